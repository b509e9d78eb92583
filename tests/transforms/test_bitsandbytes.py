"""bitsandbytes' 8-bit optimizers and a 4-bit frozen base work, or are refused by name."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from lightning_rtx._compat.modules import tensors_in
from tests.compare import bits
from tests.harness import Job, assert_close, exact, loops, sharded

bnb = pytest.importorskip("bitsandbytes")
pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("ignore:::bitsandbytes")]


class Adapted(nn.Module):
    def __init__(self, is_quantised=False):
        super().__init__()
        self.base = nn.Linear(128, 128)
        if is_quantised:
            self.base = bnb.nn.Linear4bit(128, 128, compute_dtype=torch.float32).to("cpu")
        self.base.requires_grad_(False)
        self.down, self.up = nn.Linear(128, 64), nn.Linear(64, 128)

    def forward(self, inputs):
        return (self.base(inputs) + self.up(self.down(inputs))).square().mean()


def job(is_quantised=False, **fields):
    def build():
        torch.manual_seed(0)
        return Adapted(is_quantised)

    return Job(
        build,
        lambda net, inputs, *_: net(inputs),
        micro_batch=lambda index, rank: torch.arange(512.0).add(index + 9 * rank).sin().view(4, -1),
        **{"optimizer": partial(bnb.optim.AdamW8bit, lr=1e-2), "steps": range(3)} | fields,
    )


@pytest.mark.parametrize("loop", [loops.trainer, loops.accelerate])
def test_a_4_bit_base_trains_in_stage_3_as_under_ddp(loop):
    quantised = job(is_quantised=True, optimizer=torch.optim.AdamW)
    assert_close(loop(quantised, sharded(3)).weights, loop(quantised, None).weights)


@pytest.mark.parametrize("loop", [loops.trainer, loops.accelerate])
@pytest.mark.parametrize("is_quantised", [False, True])
@pytest.mark.parametrize("config", [exact(), sharded(1), sharded(2)], ids=["unsharded", "1", "2"])
def test_they_train_as_under_ddp(loop, is_quantised, config):
    ours, stock = (loop(job(is_quantised=is_quantised), each) for each in (config, None))
    assert_close(ours.weights, stock.weights)
    assert ours.optimizer_state["state"].keys() == stock.optimizer_state["state"].keys()


@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 2), (1, 2)])
def test_an_8_bit_optimizer_resumes(before, after):
    first = loops.fabric(job(), sharded(before))
    later = job(steps=range(3, 6), resume=first.checkpoint, epochs=1)
    resumed = loops.fabric(later, sharded(after))
    assert_close(resumed.weights, loops.fabric(job(steps=range(6)), None).weights)


def test_an_8_bit_optimizer_is_refused_in_stage_3():
    with pytest.raises(rtx.ConfigError, match=r"AdamW8bit cannot be used with .*stage=3"):
        loops.trainer(job(), sharded(3))


def test_a_module_that_is_registered_for_32_bits_keeps_them_in_stage_2():
    def build():
        net = job().make()
        manager = bnb.optim.GlobalOptimManager.get_instance()
        manager.register_module_override(net.up, "weight", {"optim_bits": 32})
        return net

    def dtypes(config):
        bnb.optim.GlobalOptimManager.get_instance().initialize()
        found = loops.fabric(replace(job(), make=build), config).optimizer_state["state"]
        return {key: [each.dtype for each in tensors_in(state)] for key, state in found.items()}

    expected = dtypes(None)
    assert (torch.uint8 in expected[0], torch.uint8 in expected[2]) == (True, False)
    assert dtypes(sharded(2)) == expected
    bnb.optim.GlobalOptimManager.get_instance().initialize()


@pytest.mark.parametrize("config", [exact(offload={"enable": True}), sharded(1), sharded(2)])
def test_they_work_beside_half_weights(config):
    amp = {"amp": {"enable": True, "dtype": "bf16", "level": "o2"}}
    ours, plain = (loops.fabric(job(is_quantised=True), each | amp) for each in (config, exact()))
    assert_close(ours.weights, plain.weights)


@pytest.mark.parametrize("storage", [torch.float32, torch.bfloat16], ids=str)
def test_half_weights_leave_4_bit_bytes_that_are_stored_as_floats_alone(storage):
    def build():
        net = job().make()
        base = bnb.nn.Linear4bit(128, 128, compute_dtype=torch.float32, quant_storage=storage)
        net.base = base.to("cpu").requires_grad_(False)
        return net

    amp = {"enable": True, "dtype": "bf16", "level": "o2"}
    found = loops.fabric(replace(job(optimizer=torch.optim.AdamW), make=build), exact(amp=amp))
    assert bits([found.weights["base.weight"]]) == bits([build().base.weight.data])


def test_the_default_config_leaves_the_scales_of_a_large_4_bit_weight_on_its_card(nccl_device):
    def build():
        net = job().make()
        wide = partial(bnb.nn.Linear4bit, compute_dtype=torch.float32)
        net.base = nn.Sequential(wide(128, 2048), wide(2048, 128)).requires_grad_(False)
        return net

    quantised = replace(job(optimizer=torch.optim.AdamW), make=build)
    found = loops.accelerate(quantised, {}, nccl_device).net
    assert found.base[0].weight.quant_state.absmax.is_cuda
