"""Each memory option's peak memory and step time, beside stock DDP and FSDP."""

import ctypes
import gc
import re
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import lightning_rtx as rtx
from benchmarks import workload
from benchmarks.harness import show
from benchmarks.step import Peer

SIZES = {"cpu": (6, 384, 4), "cuda": (12, 768, 32)}  # layers, width, sequences a rank
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class FullySharded(workload.Transformer):
    def __init__(self, layers, width, **keywords):
        super().__init__(layers, width)
        self.keywords = keywords

    def configure_model(self):
        for part in (*self.blocks, self):
            fully_shard(part, mesh=self.device_mesh["data_parallel"], **self.keywords)

    def training_step(self, batch):
        return self(batch)

    forward = workload.Transformer.loss


def contenders(options):
    layers, width, batch_size = SIZES[options.device]
    plain = partial(workload.Transformer, layers, width)

    def training(make_strategy, make_module=plain, **kwargs):
        return partial(workload.Training, make_strategy, options, make_module, batch_size, **kwargs)

    def fsdp(**keywords):
        strategy = partial(ModelParallelStrategy, options.ranks, 1)
        return training(strategy, partial(FullySharded, layers, width, **keywords))

    def ours(**sections):
        config = {name: {"enable": True, **fields} for name, fields in sections.items()}
        return training(partial(rtx.RTXStrategy, config))

    halved = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)
    o2, third = {"dtype": "bf16", "level": "o2"}, {"stage": 3, "enable_overlap": True}
    return {
        "DDP": training(partial(Peer, 4)),
        "DDP, bf16-mixed": training(partial(Peer, 4), precision="bf16-mixed"),
        "FSDP2 as stage 2, bf16 gradients": fsdp(reshard_after_forward=False, mp_policy=halved),
        "FSDP2 as stage 3, bf16 gradients": fsdp(mp_policy=halved),
        "rtx": ours(),
        **{f"rtx, bf16 {x}": ours(amp={"dtype": "bf16", "level": x}) for x in ("o1", "o2", "o3")},
        "rtx, recompute": ours(recompute={}),
        **{f"rtx, stage {n}": ours(sharding={"stage": n}) for n in (1, 2, 3)},
        **{f"rtx, stage {n}, overlap": ours(sharding=third | {"stage": n}) for n in (1, 2, 3)},
        "rtx, stage 3, overlap, o2, recompute": ours(sharding=third, amp=o2, recompute={}),
        "rtx, qat": ours(qat={}),
    }


def memory(device, *, restart_peak=False):
    """Bytes now and at the peak: of the card's allocator, or resident in the process."""
    if device == "cuda":
        if restart_peak:
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    if restart_peak:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    status = Path("/proc/self/status").read_text()
    return [int(re.search(rf"{name}:\s+(\d+)", status)[1]) * 1024 for name in ("VmRSS", "VmHWM")]


def run(options):
    makers = {
        n: make for n, make in contenders(options).items() if re.search(options.only or "", n)
    }
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 16)  # so that a freed tensor leaves the process
    trainings, peaks = {}, {}
    for name, make in makers.items():
        if options.device == "cpu":  # what a contender imports and compiles is not its memory
            (first := make())()
            first.finish()
            del first
        gc.collect()
        before, _ = memory(options.device, restart_peak=True)
        (training := make())()
        gc.collect()
        memory(options.device, restart_peak=True)
        training()
        trainings[name], peaks[name] = training, (memory(options.device)[1] - before) / 2**20
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 25)
    libc.mallopt(M_TRIM_THRESHOLD, 1 << 26)
    times = workload.race(trainings, options)
    layers, width, batch_size = SIZES[options.device]
    base_peak, base_time = peaks.get("DDP", torch.nan), times.get("DDP", torch.nan)
    show(
        f"Options: {layers} layers, {width} wide, {batch_size * workload.TOKENS} tokens a rank",
        ["", "peak MiB", "of DDP's", "ms", "times DDP's speed"],
        [(n, peaks[n], peaks[n] / base_peak, t * 1e3, base_time / t) for n, t in times.items()],
    )
