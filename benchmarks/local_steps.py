"""A Trainer step with local steps, beside int2 without them and beside a free link."""

from functools import partial

import torch.distributed as dist

import lightning_rtx as rtx
from benchmarks import workload
from benchmarks.harness import clock, show
from benchmarks.step import Peer, no_communication

INT4, INT2 = ({"ring": {"compression": name}} for name in ("int4", "int2"))
EVERY = rtx.RTXConfig().local_steps.every


def run(options):
    """A turn is one whole period, so that the time is a mean over the turns of all parameters."""
    training = partial(workload.Training, options=options, tokens=options.tokens)
    makers = {
        "no communication": partial(Peer, 25, no_communication),
        "local steps, int4": partial(rtx.RTXStrategy, INT4 | {"local_steps": {"enable": True}}),
    }
    trainings = {name: training(make) for name, make in makers.items()}
    (local := trainings["local steps, int4"])()
    ring, module = local.trainer.strategy.ring, local.trainer.lightning_module
    before, first = ring.stats.bytes_sent, local.trainer.global_step
    times = workload.race(trainings, options, EVERY, finishes=False)
    sent = (ring.stats.bytes_sent - before) / (local.trainer.global_step - first)
    for each in trainings.values():
        each.finish()
    (plain := training(partial(rtx.RTXStrategy, INT2)))()
    times["int2"] = sorted(clock(plain) for _ in range(3))[1]
    plain.finish()
    size = dist.get_world_size()
    ddps = sum(p.nbytes for p in module.parameters()) * 2 * (size - 1) / size
    show(
        f"Local steps, in which rank 0 sends {ddps / sent:.0f} times fewer bytes than under DDP",
        ["", "ms", "share of a free link's speed"],
        [(name, t * 1e3, times["no communication"] / t) for name, t in times.items()],
    )
