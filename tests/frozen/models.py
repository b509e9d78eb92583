"""Adapters on a frozen base, and the means to run them with and without `offload.frozen`."""

import contextlib
import gc

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_rtx._params.frozen.tensor import OffloadedTensor
from tests.harness import Job, accelerator_for, exact

VOCABULARY, WIDTH = 96, 64


def frozen(config=None, resident_gib=0):
    config = config or exact()
    offload = config.get("offload", {}) | {"frozen": True, "resident_gib": resident_gib}
    return config | {"offload": offload}


class Adapted(nn.Module):
    """A frozen layer, with LoRA beside it."""

    def __init__(self, base, inputs, outputs):
        super().__init__()
        self.base, self.is_enabled = base.requires_grad_(False), True
        self.down, self.up = nn.Linear(inputs, 4, bias=False), nn.Linear(4, outputs, bias=False)

    def forward(self, hidden):
        found = self.base(hidden)
        return found + self.up(self.down(hidden)) if self.is_enabled else found


class Block(nn.Module):
    def __init__(self, width, linear):
        super().__init__()
        self.norm = nn.LayerNorm(width).requires_grad_(False)
        self.widen = Adapted(linear(width, 2 * width), width, 2 * width)
        self.narrow = linear(2 * width, width).requires_grad_(False)

    def forward(self, hidden):
        return hidden + self.narrow(self.widen(self.norm(hidden)).tanh())


class Base(nn.Module):
    """Its head is tied to its embedding. `reentrant` other than None checkpoints each block."""

    def __init__(self, blocks=4, width=WIDTH, *, linear=nn.Linear, reentrant=None, order=None):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width).requires_grad_(False)
        self.blocks = nn.ModuleList(Block(width, linear) for _ in range(blocks))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.reentrant, self.order = reentrant, order or range(blocks)

    def forward(self, tokens):
        hidden = self.embedding(tokens) / 8
        if self.reentrant:
            hidden.requires_grad_()
        for block in map(self.blocks.__getitem__, self.order):
            if self.reentrant is None:
                hidden = block(hidden)
            else:
                hidden = checkpoint(block, hidden, use_reentrant=self.reentrant)
        return self.head(hidden)


def tokens(index, rank=0, length=6):
    generator = torch.Generator().manual_seed(100 * index + rank)
    return torch.randint(VOCABULARY, (2, length), generator=generator)


def samples(count):
    return [dict.fromkeys(["inputs", "labels"], tokens(index)[0]) for index in range(count)]


def loss_of(net, batch, *_):
    batch = batch["inputs"] if isinstance(batch, dict) else batch
    return nn.functional.cross_entropy(net(batch).float().flatten(0, 1), batch.roll(1).flatten())


def job(make=Base, **fields):
    return Job(**{"make": make, "loss": loss_of, "micro_batch": tokens} | fields)


def is_offloaded(tensor):
    return isinstance(tensor, OffloadedTensor)


def base_bytes(net):
    return sum(p.nbytes for p in net.parameters() if not p.requires_grad)


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        ours, theirs = (
            t.cpu().contiguous().view(-1).view(torch.uint8) for t in (found[name], value)
        )
        assert torch.equal(ours, theirs), name


class Run:
    """A prepared model and its optimizer."""

    def __init__(self, accelerator, net):
        self.accelerator, self.net = accelerator, net
        optimizer = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], 1e-2)
        self.model, self.optimizer = accelerator.prepare(net, optimizer)
        self.steps = 0

    def batch(self, length=6):
        batch = tokens(self.steps, self.accelerator.process_index, length)
        return batch.to(self.accelerator.device)

    def step(self, batch=None, loss_of=loss_of):
        loss = loss_of(self.model, self.batch() if batch is None else batch)
        self.accelerator.backward(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        return loss.detach()

    def weights(self):
        state = self.accelerator.get_state_dict(self.model)
        return {name: value.to("cpu", copy=True) for name, value in state.items()}


@contextlib.contextmanager
def running(config, device, make=Base, **arguments):
    gc.collect()  # an earlier test's models share the process's budget and memory
    with accelerator_for(config, device, **arguments) as accelerator:
        torch.manual_seed(0)
        yield Run(accelerator, make())


def beside_resident(script, device, config=None, make=Base, **arguments):
    """Run `script(run)` with a resident base and with an offloaded one, and compare the bits."""
    results = []
    for offloads in (False, True):
        given = frozen(config) if offloads else config or exact()
        with running(given, device, make, **arguments) as run:
            assert any(map(is_offloaded, run.net.parameters())) == offloads
            found = script(run) or []
            results.append(run.weights() | {f"result {n}": t.cpu() for n, t in enumerate(found)})
    assert_same_bits(results[1], results[0])
