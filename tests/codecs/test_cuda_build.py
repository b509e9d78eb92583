"""What can be known about the CUDA kernels without a card."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.codecs.backends import NEEDS_INTERPRETER
from tests.package.scripts import ROOT, run_python

SHARED_KIB = {75: 64, 86: 99, 89: 99, 120: 99}  # the most that one block may have

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch
from lightning_rtx._comm.codecs.select import codec_for
print([codec_for(torch.device("cuda", 0)).name for _ in range(2)], "numba" in sys.modules)
"""


@pytest.mark.timeout(600)
@pytest.mark.parametrize("card", [pytest.param(cc, marks=NEEDS_INTERPRETER) for cc in SHARED_KIB])
def test_every_variant_compiles(card):
    def build(part):
        program = "-m", "tests.codecs.compile_triton", card, part, 2
        return run_python(*program, folder=ROOT, TRITON_INTERPRET="0", timeout=580)

    with ThreadPoolExecutor() as pool:
        output = "".join(pool.map(build, range(2)))
    variants = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert len(variants) == 60  # a format and a pass each, whatever the shapes
    for variant in variants:
        assert variant["binary"] > 0, variant
        assert variant["shared"] <= SHARED_KIB[card] * 1024, variant
        assert variant["vectors"], variant
        assert not variant["flushes"], variant  # decoders must agree on subnormal numbers


def test_without_triton_the_reference_runs_after_one_warning_and_numba_stays_out(tmp_path):
    output = run_python("-c", WITHOUT_TRITON, folder=tmp_path)
    assert output.count("The Triton kernels cannot be loaded") == 1
    assert "['torch', 'torch'] False" in output
