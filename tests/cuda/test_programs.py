"""Whole programs as a user starts them, and runs on eight cards."""

import json
import re
from functools import partial

import pytest
import torch

from tests.compare import assert_same_on_all_ranks, error
from tests.harness import Job, loops, one_process
from tests.package.scripts import ROOT, run_python


@pytest.mark.gpu
@pytest.mark.slow
def test_the_quickstart_trains_on_two_cards(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    output = run_python(ROOT / "examples/quickstart.py", folder=tmp_path)
    assert "2 ranks on cuda, int8 ring on Triton kernels" in output
    assert float(re.search(r"Accuracy: ([\d.]+)%", output)[1]) > 95


@pytest.mark.gpu
@pytest.mark.slow
def test_the_doctor_trains_over_nccl(tmp_path):
    arguments = "doctor", "--ranks", 2, "--train", "--seconds", 10, "--json"
    output = run_python("-m", "lightning_rtx", *arguments, folder=tmp_path)
    report, _ = json.JSONDecoder().raw_decode(output[output.index("{\n") :])
    assert (report["ok"], report["backend"], report["link"]["kernels"]) == (
        True,
        "nccl",
        ["Triton"],
    )
    assert report["machines"][0]["shared_memory_mib"] > 0
    assert all(report["training"]["checks"].values())


@pytest.mark.simulated
@pytest.mark.ranks(8)
@pytest.mark.parametrize(
    ("run", "config"),
    [(loops.trainer, {}), (loops.accelerate, {"sharding": {"enable": True, "stage": 3}})],
    ids=["default", "stage 3"],
)
def test_eight_cards_follow_one(run, config, nccl_device):
    def moved(weights):
        return torch.cat([(weights[n] - x).flatten() for n, x in job.build(0).state_dict().items()])

    job = Job(optimizer=partial(torch.optim.SGD, lr=0.3), steps=range(3))
    found = run(job, config, nccl_device)
    assert 0 < error(moved(found.weights), moved(one_process(job).state_dict())) < 0.03
    if not config:
        assert_same_on_all_ranks(found.net.parameters())
