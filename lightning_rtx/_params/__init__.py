"""Where parameters and their state live: fp32 masters, shards and host memory."""

from lightning_rtx._params.building import has_meta_tensors
from lightning_rtx._params.frozen.extension import FrozenWeights, left_out
from lightning_rtx._params.layout import ShardingLayout
from lightning_rtx._params.optimizers import clone_optimizer
from lightning_rtx._params.sharded import ignored_by_ddp
from lightning_rtx._params.store import ParameterStore, gather_for_save, make_whole

__all__ = [
    "FrozenWeights",
    "ParameterStore",
    "ShardingLayout",
    "clone_optimizer",
    "gather_for_save",
    "has_meta_tensors",
    "ignored_by_ddp",
    "left_out",
    "make_whole",
]
