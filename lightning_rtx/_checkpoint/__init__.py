"""Save a run so that no kill harms the save before, and load it on whichever machines.

A front end imports only this package, and only the names below: the `Checkpointer`, and the
functions that also work outside a run.
"""

from lightning_rtx._checkpoint.checkpointer import Checkpointer, Ranks
from lightning_rtx._checkpoint.files import write_checkpoint
from lightning_rtx._checkpoint.ranges import RANGES_KEY, load_ranges, ranges_of
from lightning_rtx._checkpoint.recovery import recover_journalled
from lightning_rtx._checkpoint.saving import appearing_whole

__all__ = [
    "RANGES_KEY",
    "Checkpointer",
    "Ranks",
    "appearing_whole",
    "load_ranges",
    "ranges_of",
    "recover_journalled",
    "write_checkpoint",
]
