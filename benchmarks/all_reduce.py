"""One large all-reduce, beside the backend's own."""

import re
from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist

import lightning_rtx as rtx
from benchmarks.harness import show, take_turns
from lightning_rtx._cli.measure import mean_in_bf16

MIB = 25


def run(options):
    def data():
        return torch.randn(MIB * 2**20 // 4, device=options.device)

    with ExitStack() as stack:
        peer = dist.get_backend()
        contenders = {peer: partial(dist.all_reduce, data())}
        contenders[f"{peer}, cast to bf16"] = partial(mean_in_bf16, data())
        for algorithm in ("direct", "ring"):
            for compression in ("none", "fp16", "bf16", "int8", "int4", "int2"):
                if re.search(options.only or "", name := f"{algorithm}, {compression}"):
                    ring = rtx.Ring(algorithm=algorithm, compression=compression)
                    contenders[name] = partial(stack.enter_context(ring).all_reduce, data())
        times = take_turns(contenders, options)
    show(
        f"All-reduce of {MIB} MiB",
        ["", "ms", f"times {peer}"],
        [(name, t * 1e3, times.get(peer, torch.nan) / t) for name, t in times.items()],
    )
