"""A recomputed block sees in backward what it saw in forward, or the run says that it does not."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from tests.compare import noise
from tests.release.jobs import make_fabric

pytestmark = pytest.mark.ranks(2)


class Block(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.up, self.down, self.factor = nn.Linear(8, 16), nn.Linear(16, 8), factor
        self.calls, self.history = 0, []
        self.python, self.numpy = random.Random(0), np.random.default_rng(0)
        self.torch = torch.Generator().manual_seed(0)
        if factor is FACTORS["frozen parameter"]:
            self.codebook = nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, hidden):
        return hidden + self.down((self.up(hidden) * self.factor(self)).tanh())


def count(block):
    block.calls += 1
    return block.calls


def append(block):
    block.history.append(None)
    return len(block.history)


FACTORS = {
    "random": lambda _: random.uniform(0.2, 2),
    "numpy": lambda _: np.random.uniform(0.2, 2),
    "own random": lambda block: block.python.uniform(0.2, 2),
    "own numpy": lambda block: block.numpy.uniform(0.2, 2),
    "own torch": lambda block: torch.rand((), generator=block.torch),
    "counter": count,
    "list": append,
    "frozen parameter": lambda block: block.codebook.data.mul_(0.9).clone(),
}


def train(factor, *, recompute, wrap=lambda net: net):
    """Gives the weights, and the next random numbers."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    net = nn.Sequential(Block(factor), Block(factor))
    fabric = make_fabric({"ring": {"compression": "none"}, "recompute": {"enable": recompute}})
    model, optimizer = fabric.setup(wrap(net), torch.optim.SGD(net.parameters(), 0.1))
    for step in range(3):
        fabric.backward(model(noise(step, 4, 8)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return list(net.parameters()), random.random(), np.random.random()


@pytest.mark.parametrize("name", FACTORS)
def test_generators_and_the_blocks_own_state_move_once(name):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="lightning_rtx")
        found = train(FACTORS[name], recompute=True)
    torch.testing.assert_close(found, train(FACTORS[name], recompute=False), atol=0, rtol=0)


COUNTING = {"much": lambda n: n, "little": lambda n: 1 + n / 100, "later": lambda n: max(n, 4) / 4}


@pytest.mark.parametrize("name", COUNTING)
def test_state_that_cannot_be_replayed_is_refused(name):
    counter = itertools.count(1)
    with pytest.raises(rtx.ConfigError, match="another output from Block in backward"):
        train(lambda _: COUNTING[name](next(counter)), recompute=True)


def compiler(graphs):
    def backend(graph, inputs):
        graphs.append("".join(m.code for m in graph.modules() if hasattr(m, "code")))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return lambda module: torch.compile(module, backend=backend)


@pytest.mark.parametrize("each_block", [False, True])
def test_recomputed_blocks_are_compiled(each_block):
    def wrap(net):
        return nn.Sequential(*map(compile_, net)) if each_block else compile_(net)

    compile_ = compiler(graphs := [])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="lightning_rtx")
        found = train(lambda _: 2, recompute=True, wrap=wrap)
    assert any("tanh" in code for code in graphs)
    assert each_block or any("checkpoint" in code for code in graphs)
    torch.testing.assert_close(found, train(lambda _: 2, recompute=False))


@pytest.mark.parametrize("name", ["random", "numpy", "counter", "frozen parameter"])
def test_a_block_with_side_effects_is_compiled_rightly_or_gives_a_warning(name):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        found = train(FACTORS[name], recompute=True, wrap=compiler(graphs := []))
    is_warned = any("without torch.compile" in str(each.message) for each in seen)
    assert is_warned != any("tanh" in code for code in graphs)
    wrap = (lambda net: net) if is_warned else compiler([])  # which has its own NumPy
    torch.testing.assert_close(found, train(FACTORS[name], recompute=False, wrap=wrap))
