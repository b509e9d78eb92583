"""Communication between the ranks: small collectives, and the compressed exchange of gradients.

A DDP bucket enters at `hook`, and other tensors at `loose_tensors`. `tiling` and `schedule` say
what is sent when, and `plan` binds that to the kernels of `codecs`. One of the `executors` then
takes it through the `pipeline`, over one of the `links`. `RingEngine` owns the last four.
"""

from torch.distributed import ProcessGroup

from lightning_rtx._comm.activity import activity
from lightning_rtx._comm.cards import wait_for_cards
from lightning_rtx._comm.codecs import codec_for, kernel_name
from lightning_rtx._comm.communicator import Communicator, SingleRank
from lightning_rtx._comm.engine import RingEngine, RingStats
from lightning_rtx._comm.groups import order_nccl_launches, usable_backend
from lightning_rtx._comm.hierarchy import Hierarchy
from lightning_rtx._comm.hook import attach_ring, bypass_in, hand_over, parameter_facts
from lightning_rtx._comm.laps import Lap, laps, named_range
from lightning_rtx._comm.loose_tensors import TensorReducer
from lightning_rtx._comm.plan import PlanCache
from lightning_rtx._comm.residuals import Residuals
from lightning_rtx._comm.self_check import check_link
from lightning_rtx._comm.stopwatch import Stopwatch
from lightning_rtx._comm.tensors import as_real, gradient_bytes, gradients_of
from lightning_rtx._comm.timeouts import starting_group, timeout_for

__all__ = [
    "Communicator",
    "Hierarchy",
    "Lap",
    "PlanCache",
    "ProcessGroup",
    "Residuals",
    "RingEngine",
    "RingStats",
    "SingleRank",
    "Stopwatch",
    "TensorReducer",
    "activity",
    "as_real",
    "attach_ring",
    "bypass_in",
    "check_link",
    "codec_for",
    "gradient_bytes",
    "gradients_of",
    "hand_over",
    "kernel_name",
    "laps",
    "named_range",
    "order_nccl_launches",
    "parameter_facts",
    "starting_group",
    "timeout_for",
    "usable_backend",
    "wait_for_cards",
]
