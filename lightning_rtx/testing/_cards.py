"""Give a local rank its card, and tell a Trainer how the ranks are laid out."""

import os
from typing import Any

import torch
import torch.distributed as dist

from lightning_rtx._errors import ConfigError


def claim_card(rank: int, world_size: int, *, apart: bool = False) -> torch.device:
    """Make this rank's card the current CUDA device, and return it.

    With fewer cards than ranks, or with `apart`, each rank poses as a machine of its own. NCCL then
    lets ranks share a card, and talks over sockets.
    """
    cards = torch.cuda.device_count()
    if not cards:
        raise ConfigError(
            "CUDA ranks were asked for, but torch sees no card. Use the CPU and gloo."
        )
    if apart or cards < world_size:
        os.environ.update(
            NCCL_HOSTID=f"rank{rank}",
            NCCL_NET="Socket",
            NCCL_IB_DISABLE="1",
            NCCL_SOCKET_IFNAME=os.environ.get("GLOO_SOCKET_IFNAME", "lo"),
        )
    if cards < world_size:
        os.environ.update(NODE_RANK=str(rank), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    device = torch.device("cuda", rank if cards >= world_size else 0)
    torch.cuda.set_device(device)
    return device


def trainer_shape() -> dict[str, Any]:
    """Give the `devices` and `num_nodes` with which a Trainer joins the existing ranks."""
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    return {"devices": devices, "num_nodes": dist.get_world_size() // devices}
