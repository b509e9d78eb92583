"""What can be known about the CUDA kernels without a card."""

import importlib.metadata
import json
import os

import pytest

from lightning_rtx._comm.codecs.wire import Op
from tests.codecs.backends import NEEDS_INTERPRETER
from tests.codecs.test_codecs import FORMATS
from tests.package.scripts import ROOT, run_python

SHARED_KIB = {75: 64, 86: 99, 89: 99, 120: 99}  # the most that one block may have

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch
from lightning_rtx._comm import kernel_name
print([kernel_name(torch.device("cuda", 0)) for _ in range(2)], "numba" in sys.modules)
"""


def compile_for(cards, *flags):
    """Give the number of formats and their variants, each of which must be fit for its card."""
    program = "-m", "tests.codecs.compile_triton", *flags, *cards
    output = run_python(*program, folder=ROOT, TRITON_INTERPRET="0", timeout=1780)
    compiled = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    variants = compiled["variants"]
    assert {variant["card"] for variant in variants} == set(cards)
    # There is one for each format and pass, whatever the shapes.
    assert len({(variant["card"], variant["variant"]) for variant in variants}) == len(variants)
    for variant in variants:
        assert variant["binary"] > 0, variant
        assert variant["shared"] <= SHARED_KIB[variant["card"]] * 1024, variant
        assert variant["vectors"], variant
    return compiled["formats"], variants


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "cards_each",
    [
        pytest.param(1, marks=NEEDS_INTERPRETER),
        pytest.param(len(SHARED_KIB), marks=[*NEEDS_INTERPRETER, pytest.mark.slow]),
    ],
)
def test_every_variant_compiles(cards_each):
    """A variant takes seconds to compile, so in the quick case the cards take turns."""
    formats, variants = compile_for(SHARED_KIB, "--cards-each", cards_each)
    plain = [variant for variant in variants if "feedback" not in variant["variant"]]
    assert len(plain) / cards_each == formats * len(Op) >= 75
    assert (len(variants) - len(plain)) / cards_each == len(FORMATS) * (len(Op) - 1)
    for variant in variants:
        assert not variant["flushes"], variant  # decoders must agree on subnormal numbers


@pytest.mark.skipif("RTX_TESTS_OLDEST" not in os.environ, reason="run `make test-oldest`")
def test_the_defaults_variants_compile_with_the_triton_of_the_oldest_torch():
    assert importlib.metadata.version("triton") == "3.2.0"
    _, variants = compile_for([75, 89], "--default-only")
    assert len(variants) == 3 * len(Op) - 1
    # Its division flushes subnormal numbers. No decoder divides, so the ranks still agree.
    for variant in variants:
        allowed = set() if "DECODE" in variant["variant"] else {"div.rn.ftz.f32"}
        assert set(variant["flushes"]) <= allowed, variant


@pytest.mark.slow
def test_without_triton_the_reference_runs_after_one_warning_and_numba_stays_out(tmp_path):
    output = run_python("-c", WITHOUT_TRITON, folder=tmp_path)
    assert output.count("The Triton kernels cannot be loaded") == 1
    assert "['torch', 'torch'] False" in output
    assert "triton-windows" in output
