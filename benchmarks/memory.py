"""The ring's buffers beside the gradients, early and late in a run."""

import gc
from functools import partial

import lightning_rtx as rtx
from benchmarks import workload
from benchmarks.harness import show
from lightning_rtx._comm.links import Arena

LATER_STEPS = 10


def wire_mib():
    gc.collect()
    return (
        sum(b.nbytes for a in gc.get_objects() if type(a) is Arena for b in a.buffers.values())
        / 2**20
    )


def run(options):
    rows = []
    for compression in ("int8", "none"):
        others = wire_mib()
        strategy = partial(rtx.RTXStrategy, {"ring": {"compression": compression}})
        training = workload.Training(strategy, options)
        training()
        early = wire_mib() - others
        for _ in range(LATER_STEPS):
            training()
        late = wire_mib() - others
        gradients = sum(p.grad.nbytes for p in training.trainer.model.parameters()) / 2**20
        training.finish()
        rows.append((compression, early, late, late / gradients))
    show(
        f"Wire buffers, for {gradients:.1f} MiB of gradients",
        ["", f"MiB at step {workload.WARM_UP}", f"{LATER_STEPS} steps later", "share of gradients"],
        rows,
    )
