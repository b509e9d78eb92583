"""Sharded steps beside DDP and FSDP2 on a slow link, and what offload leaves on the card."""

import gc
from functools import partial

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import MixedPrecisionPolicy

import lightning_rtx as rtx
from benchmarks import workload
from benchmarks.harness import show
from benchmarks.options import FullySharded, memory, returning_freed_memory
from benchmarks.step import Peer

LAYERS = (20, 40)
"""Of two models whose buckets have reached their full size, so that only the rest grows."""


def sharded(stage, codec, overlaps=True, **sections):
    fields = {
        "enable": True,
        "stage": stage,
        "param_compression": codec,
        "enable_overlap": overlaps,
    }
    return partial(rtx.RTXStrategy, {"sharding": fields, **sections})


def run(options):
    """The peaks need a process of their own, since earlier trainings disturb its memory."""
    (offload if options.only == "offload" else speed)(options)


def speed(options):
    def fsdp(**keywords):
        policy = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)
        module = partial(
            FullySharded, workload.LAYERS, workload.WIDTH, mp_policy=policy, **keywords
        )
        return workload.Training(partial(ModelParallelStrategy, options.ranks, 1), options, module)

    ours = {"rtx, unsharded": partial(rtx.RTXStrategy, {})}
    for stage, codecs in [(1, "int8"), (2, "none int8 int4"), (3, "none int8")]:
        ours |= {f"rtx, stage {stage}, {codec}": sharded(stage, codec) for codec in codecs.split()}
    ours["rtx, stage 2, int8, no overlap"] = sharded(2, "int8", overlaps=False)
    ours["rtx, stage 2, int8, offload"] = sharded(2, "int8", offload={"enable": True})
    trainings = {
        "DDP": workload.Training(partial(Peer, 4), options),
        "FSDP2 as stage 2": fsdp(reshard_after_forward=False),
        "FSDP2 as stage 3": fsdp(),
        **{name: workload.Training(make, options) for name, make in ours.items()},
    }
    times = workload.race(trainings, options, steps=5)
    peers = [times.get(name, torch.nan) for name in ("DDP", "FSDP2 as stage 3")]
    show(
        f"Sharded step, {workload.TOKENS} tokens a rank",
        ["", "ms", "times DDP's speed", "times FSDP2's, as stage 3"],
        [(name, t * 1e3, *(peer / t for peer in peers)) for name, t in times.items()],
    )


def on_host(training):
    """On CPU ranks, the bytes of the tensors that offload keeps off a card."""
    masters = training.trainer.strategy._session._models.store.masters
    held = [*masters.values.values(), *masters.published.values()]
    for optimizer in training.trainer.optimizers:
        held += [each for state in optimizer.state.values() for each in state.values()]
    return sum(each.nbytes for each in held)


def offload(options):
    def peak(make, layers, *, offloads):
        gc.collect()
        before, _ = memory(options.device, restart_peak=True)
        training = workload.Training(make, options, partial(Short, layers))
        training()
        gc.collect()
        memory(options.device, restart_peak=True)
        training()
        used = memory(options.device)[1] - before
        used -= on_host(training) if offloads and options.device == "cpu" else 0
        count = sum(p.numel() for p in training.trainer.lightning_module.parameters())
        training.finish()
        return count, used

    rows, amp = [], {"enable": True, "dtype": "bf16", "level": "o2"}
    with returning_freed_memory():
        for offloads in (False, True):
            make = sharded(2, "none", amp=amp, offload={"enable": offloads})
            peak(make, 1, offloads=offloads)  # what is imported and compiled is nobody's memory
            (few, least), (many, most) = (peak(make, n, offloads=offloads) for n in LAYERS)
            slope = (most - least) / (many - few)
            rows.append(("offload" if offloads else "none", slope, (least - slope * few) / 2**20))
    show("Peak on the card: o2, stage 2", ["", "bytes a parameter", "fixed MiB"], rows)


class Short(workload.Transformer):
    """Reads so few tokens that activations take next to nothing."""

    def training_step(self, batch):
        hidden = self.embedding(batch[:, :2]) + self.positions[:2]
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden).float().square().mean()
