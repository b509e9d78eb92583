"""The ring's buffers beside the gradients, early and late in a run."""

import gc

import lightning as L

import lightning_rtx as rtx
from benchmarks import workload
from benchmarks.harness import show
from lightning_rtx._ring.pipeline import Arena

EARLY, LATE = 2, 12


class Gauge(L.Callback):
    def __init__(self):
        self.buffers = []

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step in (EARLY, LATE):
            gc.collect()
            arenas = [item for item in gc.get_objects() if type(item) is Arena]
            self.buffers.append(sum(arena._memory.nbytes for arena in arenas) / 2**20)
            self.gradients = sum(p.grad.nbytes for p in module.parameters()) / 2**20


def run(options):
    rows = []
    for compression in ("int8", "none"):
        gauge = Gauge()
        strategy = rtx.RTXStrategy({"ring": {"compression": compression}})
        workload.train(strategy, LATE - workload.WARM_UP, [gauge])
        rows.append((compression, *gauge.buffers, gauge.buffers[-1] / gauge.gradients))
    show(
        f"Wire buffers, for {gauge.gradients:.1f} MiB of gradients",
        ["", f"MiB at step {EARLY}", f"MiB at step {LATE}", "share of the gradients"],
        rows,
    )
