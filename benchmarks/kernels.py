"""The int8 kernels on buckets of real models, beside a plain copy."""

from functools import partial

import torch
import torch.distributed as dist

from benchmarks import layouts
from benchmarks.harness import show, take_turns
from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs import kernels_for
from lightning_rtx._comm.codecs.formats import INT8
from lightning_rtx._comm.codecs.wire import ALIGNMENT, Message, Mix, Op

# Each is larger than the caches, and on a card it is repeated to hide a launch.
BUCKETS = {
    "Llama": layouts.llama(layers=1, words=128),
    "GPT-2": layouts.gpt2(layers=2, words=5073),
    "GPT-2 with a head of 3": [*layouts.gpt2(layers=2, words=5073), (3,)],
    "U-Net": layouts.unet(),
}
CALLS = {"cpu": 1, "cuda": 20}
PEERS = 7


def passes(shapes, dtype, options):
    """Each pass's speed as times that of a copy, and the copy's in GB/s."""
    described = [tiling.parameter_layout(shape, INT8) for shape in reversed(shapes)]
    data = torch.randn(sum(each.numel for each in described), device=options.device).to(dtype)
    kernels = kernels_for(data.device, INT8, dtype)

    def bound(ranks):
        message = Message.of(tiling.chunks(described, ranks, dtype.itemsize)[0], dtype.itemsize)
        pitch = -(-message.nbytes // ALIGNMENT) * ALIGNMENT
        mix = Mix(1 / ranks, 1 / ranks, 1.0, max(ranks - 1, 1), 1, pitch)
        source, target = data.new_zeros(2, mix.peers * pitch, dtype=torch.uint8)
        kernel = kernels.bind(message, dtype, data.device)
        kernel(Op.ENCODE, mix, data, target, source)
        return lambda op: kernel(op, mix._replace(wire=0.5, local=0.5), data, source, target)

    def on_rank_0(launch, *args):  # since ranks may share a card
        for _ in range(CALLS[options.device] * (dist.get_rank() == 0)):
            launch(*args)

    whole, owned = bound(1), bound(PEERS + 1)
    contenders = {"copy": partial(on_rank_0, data.clone().copy_, data)}
    for op in (Op.ENCODE, Op.ACCUMULATE, Op.FINISH, Op.DECODE):
        contenders[op.name.lower()] = partial(on_rank_0, whole, op)
    contenders[f"finish, {PEERS + 1} ranks"] = partial(on_rank_0, owned, Op.FINISH)
    times = take_turns(contenders, options)
    copy = times.pop("copy", torch.nan)
    speeds = {name: copy / seconds for name, seconds in times.items()}
    return {"copy, GB/s": CALLS[options.device] * data.nbytes / 1e9 / copy} | speeds


def run(options):
    found = {
        (name, str(dtype).removeprefix("torch.")): passes(shapes, dtype, options)
        for dtype in (torch.float32, torch.bfloat16)
        for name, shapes in BUCKETS.items()
    }
    show(
        "The int8 kernels' passes over a bucket, as times the speed of copying it",
        ["", "", *next(iter(found.values()))],
        [(*key, *speeds.values()) for key, speeds in found.items()],
    )
