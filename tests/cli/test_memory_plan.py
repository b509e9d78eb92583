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


@pytest.mark.parametrize(("text", "number"), [("13B", 13e9), ("350m", 35e7), ("1.5b", 1.5e9)])
def test_a_count_may_have_a_suffix(text, number):
    outputs = {plan(f"--parameters {each} --cards 2 --memory 24").stdout for each in (text, number)}
    assert len(outputs) == 1


def test_a_base_that_is_larger_than_the_card_goes_to_the_host():
    output = plan("--adapters --base-bits 4 --parameters 70B --cards 2 --memory 24").stdout
    assert rtx.RTXConfig(**yaml.safe_load(output.split("\n\n")[1])).offload.frozen
    assert f"{70e9 * (4 + 32 / 64) / 8 / 2**30:.1f} GiB of host memory" in output
    assert "about 1,700 tokens" in output


@pytest.mark.parametrize("kind", ["", "--adapters", "--adapters --base-bits 4"])
@pytest.mark.parametrize("parameters", ["350M", "1.5B", "7B", "11B", "34B"])
def test_what_fits_leaves_room_for_activations_and_has_a_config_that_loads(kind, parameters):
    found = json.loads(
        plan(f"{kind} --parameters {parameters} --cards 2 --memory 24 --json").stdout
    )
    left = [24 - each["card_gib"] for each in found["choices"] if each["fits"]]
    assert min(left, default=24) >= 1 + found["activation_gib"] > 1.5
    assert bool(left) == bool(found["fastest"] and rtx.RTXConfig(**found["fastest"]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--parameters 7e9 --cards 2", "--memory together"),
        ("--parameters nan --cards 2 --memory 24", "positive and finite"),
        ("--parameters 7e9 --cards 2 --memory 0", "positive and finite"),
        ("--parameters 7e9 --cards 2 --memory 24 --world-size 2", "takes no world_size"),
        ("--parameters 7G --cards 2 --memory 24", "as in 7e9, 13B or 350M"),
        ("--adapters", "--memory together"),
        ("--parameters 7B --cards 2 --memory 24 --base-bits 4", "needs --adapters"),
        ("--parameters 7B --cards 2 --memory 24 --adapters --base-bits 3", "give 16, 8 or 4"),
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
