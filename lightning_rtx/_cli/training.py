"""`lightning-rtx doctor --train` trains a small model under stock DDP and under this package.

DDP inspects a hook's annotations, so this file must not postpone them.
"""

import gc
import logging
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

from lightning_rtx._cli import small_model
from lightning_rtx._cli.findings import LOSS_TOLERANCE
from lightning_rtx._cli.measure import Say
from lightning_rtx._comm import Communicator, wait_for_cards
from lightning_rtx._compat.modules import tensors_in
from lightning_rtx._step.gradients import checksum
from lightning_rtx.fabric import RTXStrategy
from lightning_rtx.testing._cards import trainer_shape

STOCK, HOOK, OURS = "DDP", "DDP, bf16 hook", "lightning-rtx"
_WARM_UP, _LEAST_STEPS, _MOST_STEPS, _RESUMED_STEPS = 3, 20, 1000, 3
_HELD_OUT, _REPORTS = 64, 4


class _Size(NamedTuple):
    """The model, and the rows that a rank takes in a step."""

    layers: int
    width: int
    tokens: int
    rows: int


_SMALL, _LARGE = _Size(4, 192, 64, 4), _Size(8, 512, 256, 16)
_GIGAFLOPS_FOR_LARGE = 2000
"""At this speed a step of the large model takes about half a second."""


def _bf16_hook(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP refuses torch's own function without NCCL, by its name."""
    return bf16_compress_hook(None, bucket)  # type: ignore[arg-type]


class WithBf16Hook(DDPStrategy):
    """Fabric's strategy, with torch's bf16 hook."""

    def setup_module(self, module: nn.Module) -> Any:
        model = super().setup_module(module)
        model.register_comm_hook(None, _bf16_hook)
        return model


class _Training:
    """One run. Its weights and its batches are the same under every strategy."""

    def __init__(self, name: str, device: torch.device, size: _Size) -> None:
        gc.collect()
        self._device, self.size, self.peak_bytes = device, size, 0
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        kind = WithBf16Hook if name == HOOK else DDPStrategy
        quiet = {"report": {"enable": False}}  # the doctor has a table of its own
        self.strategy: Any = (
            RTXStrategy(quiet) if name == OURS else kind(gradient_as_bucket_view=True)
        )
        precision: Any = "16-mixed" if device.type == "cuda" else "32-true"
        self.fabric = Fabric(
            accelerator=device.type, strategy=self.strategy, precision=precision, **trainer_shape()
        )
        self.fabric.launch()
        torch.manual_seed(0)
        module = small_model.SmallModel(*self.size[:3])
        optimizer = torch.optim.AdamW(module.parameters(), 5e-4, fused=True)
        self.model, self.optimizer = self.fabric.setup(module, optimizer)
        wait_for_cards()  # Lightning makes DDP on a new stream, and orders nothing behind that
        self.state = {"model": self.model, "optimizer": self.optimizer}
        text = small_model.text(self.size.tokens).to(self.fabric.device)
        self._held_out, self._text = text[:_HELD_OUT], text[_HELD_OUT:]

    def step(self, number: int, *, overflows: bool = False) -> float:
        """Give the seconds that it took."""
        started, fabric = time.perf_counter(), self.fabric
        generator = torch.Generator().manual_seed(number * fabric.world_size + fabric.global_rank)
        rows = torch.randint(len(self._text), (self.size.rows,), generator=generator)
        loss = self.model(self._text[rows])
        if overflows:
            loss.register_hook(lambda gradient: gradient * torch.inf)
        fabric.backward(loss)
        self.optimizer.step()
        if is_card := self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        seconds = time.perf_counter() - started
        used = torch.cuda.max_memory_allocated() if is_card else psutil.Process().memory_info().rss
        self.peak_bytes = max(self.peak_bytes, used)
        self.optimizer.zero_grad()
        return seconds

    @torch.no_grad()
    def held_out_loss(self) -> float:
        return statistics.mean(float(self.model(rows)) for rows in self._held_out.split(16))

    def checksums(self) -> list[int]:
        tensors = [*self.model.parameters(), *tensors_in(list(self.optimizer.state.values()))]
        return [int(checksum(tensor)) for tensor in tensors]


def examine(device: torch.device, say: Say, seconds: float, gigaflops: float) -> dict[str, Any]:
    """Train for about `seconds` in all. Every rank gives the same report.

    `gigaflops` is the speed of the slowest rank, and the same on all.
    """
    size = _LARGE if gigaflops >= _GIGAFLOPS_FOR_LARGE else _SMALL
    logging.getLogger("lightning.fabric.utilities.rank_zero").setLevel(logging.WARNING)
    logging.getLogger("lightning_rtx").setLevel(logging.ERROR)  # a step is skipped on purpose
    comm, runs = Communicator.of(device=device), {}
    say("timing a few steps")
    training: Any = _Training(STOCK, device, size)
    first = [training.step(number) for number in range(2 * _WARM_UP)][_WARM_UP:]
    fitting = int(seconds / 3.5 / max(comm.all_gather_object(statistics.median(first))))
    steps = min(max(fitting, _LEAST_STEPS), _MOST_STEPS)
    for name in (STOCK, HOOK, OURS):
        training = None  # so that its memory is free before the next is measured
        training, times = _Training(name, device, size), []
        for number in range(steps):
            if number % (steps // _REPORTS + 1) == 0:
                say(f"training under {name}, at step {number} of {steps}")
            times.append(training.step(number))
        mine = statistics.median(times[_WARM_UP:]), training.peak_bytes
        step_seconds, peak = map(max, zip(*comm.all_gather_object(mine), strict=True))
        runs[name] = {
            "step_ms": step_seconds * 1e3,
            "peak_mib": peak / 2**20,
            "loss": comm.broadcast_object(training.held_out_loss(), 0),
        }
    for run in runs.values():
        run["speedup"] = runs[STOCK]["step_ms"] / run["step_ms"]
    checks = {
        "loss_agrees": abs(runs[OURS]["loss"] / runs[STOCK]["loss"] - 1) <= LOSS_TOLERANCE,
        "replicas_identical": training.checksums()
        == comm.broadcast_object(training.checksums(), 0),
    }
    say("letting a gradient overflow on one rank")
    checks["overflow_skipped"] = _skips_an_overflow(training, steps)
    say("saving and resuming")
    checks["resume_exact"] = _resumes_exactly(training, steps, device, comm)
    everyones = comm.all_gather_object(checks)
    return {
        "parameters": sum(parameter.numel() for parameter in training.model.parameters()),
        "steps": steps,
        "runs": runs,
        "checks": {name: all(theirs[name] for theirs in everyones) for name in checks},
    }


def _skips_an_overflow(training: _Training, step: int) -> bool:
    before, fabric = training.checksums(), training.fabric
    training.step(step, overflows=fabric.global_rank == fabric.world_size - 1)
    return training.strategy.precision.scaler.last_step_skipped and training.checksums() == before


def _resumes_exactly(
    training: _Training, step: int, device: torch.device, comm: Communicator
) -> bool:
    def go_on(run: _Training) -> list[int]:
        for number in range(step, step + _RESUMED_STEPS):
            run.step(number)
        run.strategy.ring.close()
        return run.checksums()

    with tempfile.TemporaryDirectory(prefix="rtx-doctor-") as folder:
        path = Path(comm.broadcast_object(folder, 0), "saved.ckpt")
        training.fabric.save(path, training.state)
        expected = go_on(training)
        resumed = _Training(OURS, device, training.size)
        resumed.fabric.load(path, resumed.state)
        return go_on(resumed) == expected
