"""A Trainer step, beside DDP and torch's compression hooks, each at its best bucket size."""

from functools import partial

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import lightning_rtx as rtx
from benchmarks import workload
from benchmarks.harness import show


def no_communication(_, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


class Peer(DDPStrategy):
    """Stock DDP with a hook, which Lightning itself registers only on CUDA."""

    def __init__(self, bucket_mib, hook=None, state=None):
        super().__init__(bucket_cap_mb=bucket_mib, gradient_as_bucket_view=True)
        self.hook, self.state = hook, state

    def _register_ddp_hooks(self):
        if self.hook:
            self.model.register_comm_hook(self.state, self.hook)


def power_sgd(bucket_mib):
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
    return Peer(bucket_mib, powerSGD_hook.powerSGD_hook, state)


def run(options):
    def training(make_strategy, *args):
        return workload.Training(partial(make_strategy, *args), options)

    swept = {
        "DDP": Peer,
        "DDP, fp16 hook": lambda mib: Peer(mib, default_hooks.fp16_compress_hook),
        "rtx, bucket set by hand": lambda mib: rtx.RTXStrategy({}, bucket_cap_mb=mib),
    }
    contenders = {
        (name, mib): training(make, mib) for name, make in swept.items() for mib in options.buckets
    }
    # One bucket: PowerSGD issues collectives from callbacks, whose order gloo does not fix.
    contenders["DDP, PowerSGD rank 4", 100] = training(power_sgd, 100)
    contenders["rtx", None] = training(rtx.RTXStrategy, {})
    for name in ("int4", "int2"):
        contenders[f"rtx, {name}", None] = training(
            rtx.RTXStrategy, {"ring": {"compression": name}}
        )
    contenders["no communication", None] = training(Peer, 25, no_communication)
    times = workload.race(contenders, options)

    sweeps = {name: {} for name, _ in times}
    for (name, mib), seconds in times.items():
        sweeps[name][mib] = seconds
    best = {name: min(sweep.values()) for name, sweep in sweeps.items()}
    show(
        f"Trainer step: {workload.LAYERS} layers, {workload.WIDTH} wide, "
        f"{workload.TOKENS} tokens a rank",
        ["", "best ms", "times DDP's speed", "share of a free link", "ms by bucket MiB"],
        [
            (
                name,
                best[name] * 1e3,
                best.get("DDP", torch.nan) / best[name],
                best.get("no communication", torch.nan) / best[name],
                ", ".join(f"{mib:g}: {t * 1e3:.0f}" for mib, t in sweep.items() if mib),
            )
            for name, sweep in sweeps.items()
        ],
    )
