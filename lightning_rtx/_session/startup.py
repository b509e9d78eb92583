"""What a front end does around the start of the process group, before it has a `Session`."""

import os
import warnings

from lightning_rtx._comm import Communicator, order_nccl_launches
from lightning_rtx._config import RTXConfig
from lightning_rtx._data.elastic import ElasticData
from lightning_rtx._session.world import World


def has_other_ranks() -> bool:
    """Return whether a process group of several ranks has been started."""
    return Communicator.of().size > 1


def prepare_environment() -> None:
    """Call this before the group's first message."""
    order_nccl_launches()
    restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    if restarts and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        warnings.warn(
            "If this job is to grow or shrink, start torchrun with the variable "
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1. Without it, a restart can hang.",
            stacklevel=1,
        )


def elastic_data(config: RTXConfig, world: World, **seeds: int | None) -> ElasticData:
    """Plan the batches of an elastic run. A world size that does not fit is refused here."""
    return ElasticData(config, world.comm(), **seeds)
