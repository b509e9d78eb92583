import gc
import json

import pytest
import torch
import yaml
from torch import nn

import lightning_rtx as rtx
from lightning_rtx._cli import memory_plan
from tests.cli.test_plan import plan
from tests.harness import Job, core
from tests.harness.memory import storages, tensor_bytes

WIDTH = 512


def test_the_fastest_config_that_fits_is_one_that_loads():
    output = plan("--parameters 7e9 --cards 2 --memory 24").stdout
    config = rtx.RTXConfig(**yaml.safe_load(output.split("\n\n")[1]))
    assert (config.amp.level, config.sharding.stage, config.offload.enable) == ("o2", 2, True)
    assert "91.3 GiB of host memory" in output


def test_a_small_model_is_not_sharded_and_a_huge_one_does_not_fit():
    small = json.loads(plan("--parameters 1e8 --cards 8 --memory 8 --json").stdout)
    assert list(small["fastest"]) == ["amp"]
    assert "No choice fits" in plan("--parameters 7e10 --cards 1 --memory 24").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--parameters 7e9 --cards 2", "--memory together"),
        ("--parameters nan --cards 2 --memory 24", "positive and finite"),
        ("--parameters 7e9 --cards 2 --memory 0", "positive and finite"),
        ("--parameters 7e9 --cards 2 --memory 24 --world-size 2", "takes no world_size"),
    ],
)
def test_bad_input_is_named(arguments, message):
    result = plan(arguments)
    assert result.exit_code
    assert message in result.stderr


@pytest.mark.ranks(2)
def test_the_arithmetic_is_that_of_the_tensors_in_a_run():
    def make():
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8)))

    def watch(net, _):
        tensors = [each for p in net.parameters() for each in (p, p.grad)]
        found.append((sum(storages(tensors).values()), tensor_bytes() - before))

    count = 8 * WIDTH**2
    job = Job(make, lambda net, *_: net(torch.ones(1, WIDTH)).sum(), steps=range(2), watch=watch)
    for choice in memory_plan.choices(2):
        if choice.offload:
            gc.collect()
            found, before = [], tensor_bytes()
            core(job, choice.config() | {"ring": {"buffer_size": 4096}})
            on_card, in_all = (each / count for each in found[-1])
            assert on_card == pytest.approx(choice.on_card(2), abs=0.01), choice
            assert in_all - on_card == pytest.approx(choice.on_host(2) / 2, abs=0.5), (
                choice,
                in_all,
            )
