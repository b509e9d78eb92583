"""One large all-reduce, beside the backend's own."""

from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist

import lightning_rtx as rtx
from benchmarks.harness import clock, show, take_turns

MIB = 25


def run(options):
    source = torch.randn(MIB * 2**20 // 4)
    data = torch.empty_like(source)

    def turn(all_reduce):
        data.copy_(source)
        return clock(partial(all_reduce, data))

    with ExitStack() as stack:
        peer = dist.get_backend()
        contenders = {peer: partial(turn, dist.all_reduce)}
        for compression in ("none", "int8"):
            ring = stack.enter_context(rtx.Ring(compression=compression))
            contenders[f"ring, {compression}"] = partial(turn, ring.all_reduce)
        times = take_turns(contenders, options)
    show(
        f"All-reduce of {MIB} MiB",
        ["", "ms", f"times {peer}"],
        [(name, t * 1e3, times.get(peer, torch.nan) / t) for name, t in times.items()],
    )
