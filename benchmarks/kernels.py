"""The codec's passes, beside a plain copy."""

from functools import partial

import torch

from benchmarks.harness import clock, show, take_turns
from lightning_rtx._ring import tiling
from lightning_rtx._ring.codecs.format import Kind, Message, Mix, Op
from lightning_rtx._ring.codecs.select import codec_for

SHAPE = (8192, 1536)


def run(options):
    data = torch.randn(SHAPE).flatten()
    message = Message.of(tiling.lanes([tiling.tensor_layout(SHAPE, Kind.INT8)], 1, 4)[0], 4)
    codec = codec_for(data.device.type)
    kernel = codec.bind(message, data.dtype, data.device)
    source, target = data.new_zeros(2, message.nbytes, dtype=torch.uint8)
    kernel(Op.ENCODE, Mix(), data, target, source)
    contenders = {"copy": partial(clock, partial(data.clone().copy_, data))}
    for op in Op:
        launch = partial(kernel, op, Mix(0.5, 0.5), data, source, target)
        contenders[op.name.lower()] = partial(clock, launch)
    times = take_turns(contenders, options)
    show(
        f"{codec.name} kernels on a {SHAPE[0]} x {SHAPE[1]} fp32 matrix",
        ["", "GB/s of fp32", "times a copy"],
        [(n, data.nbytes / t / 1e9, times.get("copy", torch.nan) / t) for n, t in times.items()],
    )
