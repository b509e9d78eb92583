"""A model that stands for a card: it has a speed, and a limit on the samples that fit."""

import contextlib
import time
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn

from lightning_rtx._comm import stopwatch
from tests.front_ends.tagging import CLASSES, WIDTH, tagging
from tests.harness import exact
from tests.harness.job import own_rank

PLACES = ["before the model", "forward", "loss", "backward", "end of backward"]
SMALL_BUCKETS = {"bucket_cap_mb": 0.005}
_simulated_seconds = []
"""While time is simulated, this holds the seconds for which this rank has computed."""


def compute_for(seconds):
    if _simulated_seconds:
        _simulated_seconds[0] += seconds
    else:
        time.sleep(seconds)


class _SimulatedEvent:
    """A card's event, which has the simulated time."""

    def __init__(self, enable_timing):
        self._event, self._seconds = torch.cuda.Event(), _simulated_seconds[0]
        self.record, self.query = self._event.record, self._event.query

    def elapsed_time(self, end):
        return 1000 * (end._seconds - self._seconds)


@contextlib.contextmanager
def simulated_time():
    """The stopwatch sees only `compute_for`, so the machine's load cannot move the shares."""
    _simulated_seconds.append(0.0)
    clock = SimpleNamespace(perf_counter=lambda: _simulated_seconds[0])
    cuda = SimpleNamespace(Event=_SimulatedEvent, current_stream=torch.cuda.current_stream)
    try:
        with (
            mock.patch.object(stopwatch, "time", clock),
            mock.patch.object(stopwatch, "torch", SimpleNamespace(cuda=cuda)),
        ):
            yield
    finally:
        _simulated_seconds.clear()


@dataclass
class Card:
    seconds_per_sample: float = 0
    capacity: int = 1000
    place: str = "forward"
    """Where a micro-batch that is too large runs out of memory."""
    since_call: int = 0
    """The calls before this one all fit."""
    sizes: list = field(default_factory=list)
    """Those of the micro-batches that have fitted."""
    failures: int = 0
    calls: int = 0

    def __deepcopy__(self, _):
        return self

    def enter(self, samples):
        self.is_full = samples > self.capacity and self.calls >= self.since_call
        self.calls += 1
        self.sizes += [samples] * (not self.is_full)
        self.samples = samples
        self.allocate("before the model")

    def allocate(self, place):
        if self.is_full and place == self.place:
            self.failures += 1
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


class Deep(nn.Module):
    """It has several buckets, and a layer that it never uses if asked to."""

    def __init__(self, card, *, has_unused=False, norm=nn.Identity):
        super().__init__()
        self.card = card
        layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4)]
        self.norm, self.layers = norm(20), nn.ModuleList(layers)
        self.head = nn.Linear(WIDTH, CLASSES)
        self.unused = nn.Linear(3, 3) if has_unused else None

    def forward(self, inputs, _=None):
        card = self.card
        compute_for(card.seconds_per_sample * len(inputs))
        # Autograd runs this node after those of all parameters, since it is the oldest.
        hidden = inputs.detach().requires_grad_() * 1
        hidden.grad_fn.register_hook(lambda *_: card.allocate("end of backward"))
        hidden = self.norm(hidden)
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden)
            if index == 1:
                card.allocate("forward")
                hidden.register_hook(lambda _: card.allocate("backward"))
        return self.head(hidden).float()


def on_card(card, length=48, *, model=Deep, **fields):
    """A job of `tagging`, on this rank's card."""
    job = tagging(length, **{"ddp": SMALL_BUCKETS} | fields)

    def loss(net, batch, *rest):
        card.enter(len(batch["inputs"]))
        found = job.loss(net, batch, *rest)
        card.allocate("loss")
        return found

    return replace(job, make=lambda: model(card), loss=loss)


def mine(*values):
    return values[own_rank()]


def elastic(batch, *, rest=None, **fields):
    return exact(elasticity={"enabled": True, "global_batch_size": batch, **fields}, **rest or {})
