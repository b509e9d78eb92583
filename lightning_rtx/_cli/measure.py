"""Measure the link. Every rank runs these, and gets the same answers."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from lightning_rtx._cli.ranks import Say
from lightning_rtx._comm.ring import Ring

CODECS = ("none", "fp16", "bf16", "int8", "int4")
BACKEND = "backend"
_WIDTH = 1024


def seconds(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median of the slowest rank's times, after one call to warm up."""
    finish = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    times = []
    for _ in range(1 + repeats):
        dist.barrier()
        finish()
        started = time.perf_counter()
        call()
        finish()
        times.append(time.perf_counter() - started)
    slowest = torch.tensor(times[1:], dtype=torch.float64, device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return statistics.median(slowest.tolist())


def all_reduces(
    device: torch.device, say: Say, mib: float, repeats: int, codecs: tuple[str, ...] = CODECS
) -> dict[str, dict[str, float]]:
    """For the backend and each codec: its time, its speed over the backend's, and its error."""
    rows = max(1, round(mib * 2**20 / 4 / _WIDTH))
    generator = torch.Generator().manual_seed(dist.get_rank())
    values = torch.randn(rows, _WIDTH, generator=generator).to(device)
    mean = values / dist.get_world_size()
    say(f"timing {dist.get_backend()}'s own all-reduce")
    dist.all_reduce(mean)
    times = {BACKEND: seconds(partial(dist.all_reduce, torch.zeros_like(values)), device, repeats)}
    errors = {BACKEND: 0.0}
    for codec in codecs:
        say(f"timing the ring with compression {codec}")
        with Ring(compression=codec) as ring:
            ring.all_reduce(data := values.clone())
            errors[codec] = float((data - mean).norm() / mean.norm())
            times[codec] = seconds(partial(ring.all_reduce, data), device, repeats)
    return {
        name: {
            "seconds": taken,
            "gigabytes_per_second": values.nbytes / taken / 1e9,
            "speedup": times[BACKEND] / taken,
            "relative_error": errors[name],
        }
        for name, taken in times.items()
    }


def damaged_ranks(device: torch.device) -> list[int]:
    """The ranks at which known values from the previous rank arrive wrong."""
    rank, size = dist.get_rank(), dist.get_world_size()
    where = device if dist.get_backend() == "nccl" else torch.device("cpu")

    def pattern(sender: int) -> torch.Tensor:
        return torch.arange(1 << 20, dtype=torch.int32) * 1021 + sender + 1

    received = torch.zeros(1 << 20, dtype=torch.int32, device=where)
    sending = dist.P2POp(dist.isend, pattern(rank).to(where), (rank + 1) % size)
    for work in dist.batch_isend_irecv(
        [sending, dist.P2POp(dist.irecv, received, (rank - 1) % size)]
    ):
        work.wait()
    is_intact = received.cpu().equal(pattern((rank - 1) % size))
    # As a positive answer, since a link that delivers zeros would also carry this one.
    answers = [torch.zeros(1, dtype=torch.int32, device=where) for _ in range(size)]
    dist.all_gather(answers, torch.tensor([int(is_intact)], dtype=torch.int32, device=where))
    return [index for index, answer in enumerate(answers) if answer.item() != 1]
