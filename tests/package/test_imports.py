"""A program imports only the frameworks that it uses."""

import pytest

from tests.package.scripts import run_python

LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics"}
HEAVY = LIGHTNING | {"torch", "numba", "accelerate", "transformers"}
CLI = "from lightning_rtx._cli import app; app({}.split(), standalone_mode=False)"


@pytest.mark.parametrize(
    ("code", "unused"),
    [
        ("import lightning_rtx as rtx; rtx.RTXConfig(); rtx.BatchPlan", HEAVY),
        (CLI.format("'--help'"), HEAVY),
        (CLI.format("'doctor --help'"), HEAVY),
        (CLI.format("'plan --global-batch-size 64'"), HEAVY),
        pytest.param(
            "from lightning_rtx import Ring, LossScaler, accelerate, testing; testing.spawn",
            LIGHTNING | {"transformers"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_nothing_unused_is_imported(tmp_path, code, unused):
    output = run_python("-c", f"{code}; import sys; print(*sys.modules)", folder=tmp_path)
    imported = set(output.splitlines()[-1].split())
    assert "lightning_rtx" in imported
    assert imported & unused == set()
