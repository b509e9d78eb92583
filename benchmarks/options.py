"""Each memory option's peak memory and step time, beside stock DDP and FSDP."""

import contextlib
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

# Layers, width and sequences a rank: in fp32, and in bf16, which most CPUs only emulate.
SIZES = {"cpu": [(6, 384, 4), (4, 192, 1)], "cuda": [(6, 768, 32), (6, 768, 32)]}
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


def contenders(options, size, *, half):
    layers, width, batch_size = size
    plain = partial(workload.Transformer, layers, width)

    def training(make_strategy, make_module=plain, **kwargs):
        return partial(workload.Training, make_strategy, options, make_module, batch_size, **kwargs)

    def fsdp(**keywords):
        policy = MixedPrecisionPolicy(torch.bfloat16 if half else None, torch.bfloat16)
        module = partial(FullySharded, layers, width, mp_policy=policy, **keywords)
        return training(partial(ModelParallelStrategy, options.ranks, 1), module)

    def ours(**sections):
        config = {name: {"enable": True, **fields} for name, fields in sections.items()}
        return training(partial(rtx.RTXStrategy, config))

    o2, overlap = {"dtype": "bf16", "level": "o2"}, {"enable_overlap": True}
    int8 = overlap | {"param_compression": "int8"}
    peers = {
        "DDP": training(partial(Peer, 4), precision="bf16-mixed" if half else "32-true"),
        "FSDP2 as stage 2": fsdp(reshard_after_forward=False),
        "FSDP2 as stage 3": fsdp(),
    }
    if half:
        return peers | {
            **{f"rtx, {level}": ours(amp=o2 | {"level": level}) for level in ("o1", "o2", "o3")},
            "rtx, o2, stage 2": ours(amp=o2, sharding=overlap | {"stage": 2}),
            "rtx, o2, stage 3": ours(amp=o2, sharding=overlap | {"stage": 3}),
            "the same, recompute": ours(amp=o2, sharding=overlap | {"stage": 3}, recompute={}),
        }
    return peers | {
        "rtx": ours(),
        "rtx, recompute": ours(recompute={}),
        "rtx, qat": ours(qat={}),
        **{f"rtx, stage {n}": ours(sharding={"stage": n}) for n in (1, 2, 3)},
        **{f"rtx, stage {n}, int8": ours(sharding=int8 | {"stage": n}) for n in (1, 2, 3)},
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


@contextlib.contextmanager
def returning_freed_memory():
    """In this block, a freed tensor leaves the process."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 16)
    yield
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 25)
    libc.mallopt(M_TRIM_THRESHOLD, 1 << 26)


def run(options):
    for half in (True, False):
        compare(options, SIZES[options.device][half], half=half)


def compare(options, size, *, half):
    makers = contenders(options, size, half=half)
    makers = {name: make for name, make in makers.items() if re.search(options.only or "", name)}
    trainings, peaks = {}, {}
    with returning_freed_memory():
        if options.device == "cpu":  # what is imported and compiled on the way is nobody's memory
            for make in contenders(options, (2, 48, 1), half=half).values():
                (first := make())()
                first.finish()
        for name, make in makers.items():
            gc.collect()
            before, _ = memory(options.device, restart_peak=True)
            (training := make())()
            gc.collect()
            memory(options.device, restart_peak=True)
            training()
            trainings[name], peaks[name] = training, (memory(options.device)[1] - before) / 2**20
    times = workload.race(trainings, options)
    layers, width, batch_size = size
    base_peak, base_time = peaks.get("DDP", torch.nan), times.get("DDP", torch.nan)
    show(
        f"{'bf16' if half else 'fp32'}: {layers} layers, {width} wide, "
        f"{batch_size * workload.TOKENS} tokens a rank",
        ["", "peak MiB", "of DDP's", "ms", "times DDP's speed"],
        [(n, peaks[n], peaks[n] / base_peak, t * 1e3, base_time / t) for n, t in times.items()],
    )
