"""The codec's passes, beside a plain copy."""

from functools import partial

import torch
import torch.distributed as dist

from benchmarks.harness import show, take_turns
from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs import kernels_for
from lightning_rtx._comm.codecs.formats import INT8
from lightning_rtx._comm.codecs.wire import Message, Mix, Op

# Larger than the caches, and on a card long enough to hide a launch.
SHAPES = {"cpu": (8192, 1536), "cuda": (32768, 4096)}
CALLS = {"cpu": 1, "cuda": 20}


def run(options):
    shape, calls = SHAPES[options.device], CALLS[options.device]
    data = torch.randn(shape, device=options.device).flatten()
    message = Message.of(tiling.chunks([tiling.tensor_layout(shape, INT8)], 1, 4)[0], 4)
    kernels = kernels_for(data.device, INT8)
    kernel = kernels.bind(message, data.dtype, data.device)
    source, target = data.new_zeros(2, message.nbytes, dtype=torch.uint8)
    kernel(Op.ENCODE, Mix(), data, target, source)

    def on_rank_0(launch, *args):  # since ranks may share a card
        for _ in range(calls * (dist.get_rank() == 0)):
            launch(*args)

    contenders = {"copy": partial(on_rank_0, data.clone().copy_, data)}
    for op in Op:
        arguments = op, Mix(0.5, 0.5), data, source, target
        contenders[op.name.lower()] = partial(on_rank_0, kernel, *arguments)
    times = take_turns(contenders, options)
    gigabytes = calls * data.nbytes / 1e9
    show(
        f"{kernels.name} kernels on a {shape[0]} x {shape[1]} fp32 matrix",
        ["", "GB/s of fp32", "times a copy"],
        [(name, gigabytes / t, times.get("copy", torch.nan) / t) for name, t in times.items()],
    )
