"""The parts of an ordinary training script, and one seeded choice among them."""

import os
import random
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tests.compare import noise

WIDTH, BATCH, EPOCHS = 8, 2, 3
FRONT_ENDS = ["trainer", "manual trainer", "fabric", "accelerate", "transformers"]


@dataclass(frozen=True)
class Script:
    """What a script does. A front end passes over a part that it has no way to express."""

    front_end: str
    sizes: tuple
    """The number of ranks at each start. A second start resumes from the first."""
    through_run: bool
    """Whether we come in as under `lightning-rtx run`, or by our classes."""
    batches: int
    accumulation: int
    clip: str | None
    clips_partial_sums: bool
    optimizer: str
    scheduler_interval: str
    is_bf16: bool
    has_batch_norm: bool
    bad_values: str | None
    probe: str | None
    """A second model, which is not prepared."""
    saver: str
    layout: str
    save_every: int
    total_limit: int | None
    save_hook: str | None
    late_rank: int | None
    ending: str

    @classmethod
    def draw(cls, seed):
        pick = random.Random(seed).choice
        layout, size = pick(["one place", "by step", "numbered"]), pick([1, 2, 2, 2, 3])
        ending = pick(["resume", "resume", "resume", "finish", "SIGTERM", "exception"])
        sizes = (size, pick([size, size, 1, 2])) if ending == "resume" else (size,)
        is_bf16 = pick([False, False, False, True])
        return cls(
            FRONT_ENDS[seed % len(FRONT_ENDS)],
            sizes,
            through_run=pick([False, True]) and min(sizes) > 1,
            batches=pick([4, 5, 6]),
            accumulation=pick([1, 2, 3]),
            clip=pick([None, "norm", "value"]),
            clips_partial_sums=pick([False, True]),
            optimizer="SGD" if is_bf16 else pick(["SGD", "AdamW"]),
            scheduler_interval=pick(["step", "epoch"]),
            is_bf16=is_bf16,
            # On another number of ranks, a last batch may have one sample.
            has_batch_norm=pick([False, True]) and len(set(sizes)) == 1,
            bad_values=pick([None, None, "masked rows", "mended gradient", "no loss"]),
            probe=pick([None, "on rank 0", "on rank 0, with its optimizer prepared", "on all"]),
            saver="all" if layout == "numbered" else pick(["all", "main"]),
            layout=layout,
            save_every=pick([1, 2, 3]),
            total_limit=pick([None, 1, 2]),
            save_hook=pick([None, "log", "own files", "link", "rewrite"]),
            late_rank=pick([None, None, 0, size - 1]),
            ending=ending,
        )


@dataclass
class Start:
    """One start of a script on one rank, and what it has seen."""

    script: Script
    resumes: bool
    events: list = field(default_factory=list)
    _batches: int = 0

    @property
    def rank(self):
        return int(os.environ["RANK"])

    @property
    def size(self):
        return int(os.environ["WORLD_SIZE"])

    @property
    def epochs(self):
        return EPOCHS - (self.script.ending == "resume" and not self.resumes)

    def data(self):
        rows = noise(0, self.script.batches * BATCH * self.script.sizes[0], WIDTH)
        return [{"inputs": row, "labels": row[:3].argmax()} for row in rows]

    def optimize(self, parameters):
        if self.script.optimizer == "SGD":
            optimizer = torch.optim.SGD(parameters, 0.1, momentum=0.5)
        else:
            optimizer = torch.optim.AdamW(parameters, 0.02, eps=1e-3)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

    def note(self, name, optimizer=None):
        rate = optimizer and round(optimizer.param_groups[0]["lr"], 9)
        self.events.append((name, rate))

    def begin_batch(self):
        self._batches += 1
        if self._batches == self.script.batches + 2 and self.script.ending == "SIGTERM":
            os.kill(os.getpid(), signal.SIGTERM)
        if self._batches == self.script.batches + 2 and self.script.ending == "exception":
            raise KeyError("in the script")

    @property
    def is_bad_batch(self):
        return self._batches % 3 == 1

    def mend(self, net):
        for parameter in net.parameters() if self.script.bad_values == "mended gradient" else ():
            parameter.grad.nan_to_num_(0.0)

    def dawdle(self):
        if self.rank == self.script.late_rank:
            time.sleep(0.03)

    def in_save(self, folder, step):
        """The user's own part of a save into a folder."""
        self.note(f"save into {Path(folder).name}")
        kind, folder = self.script.save_hook, Path(folder)
        if kind == "own files":
            (folder / f"rank{self.rank}.txt").write_text(str(step))
            (folder / f"step{step}-{self.rank}.txt").write_text("kept")
        elif kind == "log" and self.rank == 0:
            with (folder / "history.txt").open("a") as file:
                file.write(f"{step}\n")
        elif kind == "link" and self.rank == 0:
            Path("latest").unlink(missing_ok=True)
            Path("latest").symlink_to(folder)


class Net(nn.Module):
    def __init__(self, start):
        super().__init__()
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(16, eps=0.1) if start.script.has_batch_norm else nn.Identity()
        self.layers = nn.Sequential(nn.Linear(WIDTH, 16), norm, nn.Tanh(), nn.Linear(16, 3))
        self.gain, self.start = nn.Parameter(torch.zeros(1)), start

    def forward(self, inputs, labels):
        start, kind = self.start, self.start.script.bad_values
        if kind == "masked rows" and start.is_bad_batch and start.rank == start.size - 1:
            labels = torch.full_like(labels, -100)
        # The slope of a square root at zero is not finite.
        penalty = self.gain.square().sqrt() if kind == "mended gradient" else self.gain.square()
        return {"loss": cross_entropy(self.layers(inputs).float(), labels) + penalty.sum()}


class Probe:
    """Trains a linear layer on the inputs, beside the prepared model."""

    def __init__(self, start, prepare):
        kind, self.layer = start.script.probe, nn.Linear(WIDTH, 1)
        self.is_on = kind == "on all" or (kind is not None and start.rank == 0)
        self.optimizer = torch.optim.SGD(self.layer.parameters(), 0.05)
        if self.is_on and kind.endswith("prepared"):
            self.optimizer = prepare(self.optimizer)

    def train(self, batch, backward, clip=None):
        if self.is_on:
            backward(self.layer(batch["inputs"]).square().mean())
            if clip:
                clip(self.layer.parameters(), 0.1)
            self.optimizer.step()
            self.optimizer.zero_grad()
