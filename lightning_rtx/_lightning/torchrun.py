"""A job under torchrun, whose number of machines may change between restarts."""

import os
import warnings

import torch.distributed as dist


def nodes(given: int) -> int:
    """The script's own number of nodes, or torchrun's if the script leaves it at 1."""
    if given != 1 or not dist.is_torchelastic_launched():
        return given
    return max(
        1, int(os.environ.get("WORLD_SIZE", 1)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    )


def warn_of_shared_store() -> None:
    restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    if restarts and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        warnings.warn(
            "If this job is to grow or shrink, start torchrun with the variable "
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1. Without it, a restart can hang.",
            stacklevel=1,
        )
