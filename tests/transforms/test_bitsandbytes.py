"""bitsandbytes' 8-bit optimizers and a 4-bit frozen base work, or are refused by name."""

from functools import partial

import pytest
import torch
from torch import nn

import lightning_rtx as rtx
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
@pytest.mark.parametrize("is_quantised", [False, True])
@pytest.mark.parametrize("config", [exact(), sharded(1)], ids=["unsharded", "stage 1"])
def test_they_train_as_under_ddp(loop, is_quantised, config):
    ours, stock = (loop(job(is_quantised=is_quantised), each) for each in (config, None))
    assert_close(ours.weights, stock.weights)
    assert ours.optimizer_state["state"].keys() == stock.optimizer_state["state"].keys()


def test_an_8_bit_optimizer_resumes_in_stage_1():
    first = loops.fabric(job(), sharded(1))
    resumed = loops.fabric(job(steps=range(3, 6), resume=first.checkpoint, epochs=1), sharded(1))
    assert_close(resumed.weights, loops.fabric(job(steps=range(6)), None).weights)


@pytest.mark.parametrize("stage", [2, 3])
def test_an_8_bit_optimizer_is_refused_where_rows_are_cut(stage):
    with pytest.raises(rtx.ConfigError, match=f"AdamW8bit cannot be used with .*stage={stage}"):
        loops.trainer(job(), sharded(stage))


def test_a_4_bit_base_is_refused_in_stage_3():
    with pytest.raises(rtx.ConfigError, match=r"'net\.base\.weight', which is of type Params4bit"):
        loops.trainer(job(is_quantised=True, optimizer=torch.optim.AdamW), sharded(3))


@pytest.mark.parametrize("config", [exact(offload={"enable": True}), sharded(1)])
def test_they_work_beside_half_weights(config):
    amp = {"amp": {"enable": True, "dtype": "bf16", "level": "o2"}}
    ours, plain = (loops.fabric(job(is_quantised=True), each | amp) for each in (config, exact()))
    assert_close(ours.weights, plain.weights)
