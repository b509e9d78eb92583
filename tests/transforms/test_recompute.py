import copy
import pickle
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from lightning_rtx._params.modules import repeated_blocks
from tests.compare import noise
from tests.harness import (
    Job,
    assert_close,
    core,
    exact,
    matrix,
    sharded,
)
from tests.harness.models import TOKENS, WORDS

ON = {"recompute": {"enable": True}}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(16))
        layers = nn.Linear(16, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.3)
        self.net = nn.Sequential(*layers, nn.utils.spectral_norm(nn.Linear(64, 16)))

    def forward(self, hidden):
        return hidden + self.gain * self.net(hidden)


def stack():
    return nn.Sequential(nn.Linear(16, 16), *(Block() for _ in range(6)))


def loss(net, tokens, step, rank):
    torch.manual_seed(step)
    return net(noise(10 * step + rank, 64, 16).to(tokens.device)).float().square().mean()


@pytest.mark.ranks(2)
@matrix(
    "config",
    [
        exact(),
        exact(amp={"enable": True, "dtype": "bf16", "custom_black_list": ["gelu"]}),
        sharded(3),
    ],
    each_front_end=[1],
)
def test_weights_statistics_and_keys_are_the_same(device, run, config):
    job = Job(stack, loss, steps=range(2))
    assert_close(run(job, config | ON, device).weights, run(job, config, device).weights, 0)


@pytest.mark.ranks(2)
@matrix(
    ("names", "least", "most"),
    [
        ([], 0, 0.2),
        (["Block"], 0, 0.2),
        (["*blocks.[123]"], 0.4, 0.6),
        (["*blocks.1", "*blocks.1.net"], 0.8, 0.9),
    ],
    each_front_end=[0],
)
def test_the_named_blocks_save_only_their_inputs(device, run, names, least, most):
    def counting(net, *args):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x.nbytes) or x, lambda x: x
        ):
            return loss(net, *args)

    totals = []
    for enable in (True, False):
        saved = []
        run(
            Job(lambda: nn.Sequential(OrderedDict(blocks=stack())), counting, steps=range(1)),
            {"recompute": {"enable": enable, "checkpoints": names}},
            device,
        )
        totals.append(sum(saved))
    assert least < totals[0] / totals[1] < most


@pytest.mark.ranks(2)
def test_a_copy_of_the_model_runs_its_own_weights(device):
    net = core(Job(), ON, device).net
    net.zero_grad()
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        twin(torch.zeros(1, TOKENS, dtype=int, device=net.positions.device)).sum().backward()
        assert all(p.grad is not None for p in twin.parameters())
        assert all(p.grad is None for p in net.parameters())


@pytest.mark.ranks(2)
def test_gpt2_with_its_cache_and_every_other_option(device):
    import transformers

    def language_loss(net, tokens, step, rank):
        torch.manual_seed(step)
        return net(tokens, labels=tokens, use_cache=True).loss

    settings = transformers.GPT2Config(vocab_size=WORDS, n_embd=32, n_layer=3, n_head=2)
    job = Job(partial(transformers.GPT2LMHeadModel, settings), language_loss, steps=range(2))
    rest = {"qat": {"enable": True}, "amp": {"enable": True, "level": "o2", "init_loss_scaling": 8}}
    assert_close(
        core(job, sharded(3) | rest | ON, device).weights,
        core(job, sharded(3) | rest, device).weights,
        0,
    )


@pytest.mark.ranks(2)
def test_nothing_to_recompute_is_an_error():
    with pytest.raises(
        rtx.ConfigError, match=r"'block\.1', which matches nothing.* (net\.)?blocks\.1"
    ):
        core(Job(), {"recompute": {"enable": True, "checkpoints": ["block.1"]}})
    with pytest.raises(rtx.ConfigError, match="no repeated blocks"):
        core(Job(partial(nn.Linear, 2, 2)), ON)


def test_the_repeated_blocks_of_usual_models():
    model = nn.Transformer(8, 2, 2, 3, 8, batch_first=True)
    assert repeated_blocks(model) == [*model.encoder.layers, *model.decoder.layers]
    stages = nn.Sequential(stack(), stack())
    assert repeated_blocks(stages) == [*stages[0][1:], *stages[1][1:]]
    flat = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    assert (repeated_blocks(flat), repeated_blocks(flat, layers=True)) == ([], [flat[0], flat[2]])
