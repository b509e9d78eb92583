"""One training run, under every front end.

A front end imports only this package, and only the names below: the `Session`, the values that it
takes and gives, and the functions that are needed before there is one.
"""

from lightning_rtx._comm import ProcessGroup, RingStats, check_link, starting_group, usable_backend
from lightning_rtx._data.elastic import ElasticData, IteratorWrapper
from lightning_rtx._data.loader_workers import shelter_spawned_workers
from lightning_rtx._data.merging import detached, weighted_mean
from lightning_rtx._data.planner import BatchPlan
from lightning_rtx._data.position import Cursor
from lightning_rtx._session.ddp import check_no_other_hook, check_static_graph
from lightning_rtx._session.interface import Session
from lightning_rtx._session.runner import Batch, merged
from lightning_rtx._session.signals import end_on_second_sigterm, is_unhandled, log_stop
from lightning_rtx._session.startup import elastic_data, has_other_ranks, prepare_environment
from lightning_rtx._session.trial import Subject
from lightning_rtx._session.world import World
from lightning_rtx._step.counts import MicroBatch
from lightning_rtx._step.run_state import RunState, as_scale
from lightning_rtx._transforms import Amp

__all__ = [
    "Amp",
    "Batch",
    "BatchPlan",
    "Cursor",
    "ElasticData",
    "IteratorWrapper",
    "MicroBatch",
    "ProcessGroup",
    "RingStats",
    "RunState",
    "Session",
    "Subject",
    "World",
    "as_scale",
    "check_link",
    "check_no_other_hook",
    "check_static_graph",
    "detached",
    "elastic_data",
    "end_on_second_sigterm",
    "has_other_ranks",
    "is_unhandled",
    "log_stop",
    "merged",
    "prepare_environment",
    "shelter_spawned_workers",
    "starting_group",
    "usable_backend",
    "weighted_mean",
]
