"""Where parameters and their state live: fp32 masters and shards."""

from lightning_rtx._params.layout import ShardingLayout
from lightning_rtx._params.masters import full_optimizer_state
from lightning_rtx._params.optimizers import clone_optimizer
from lightning_rtx._params.store import ParameterStore

__all__ = ["ParameterStore", "ShardingLayout", "clone_optimizer", "full_optimizer_state"]
