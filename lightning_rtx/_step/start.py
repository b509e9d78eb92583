"""What every front end does at the start of a run."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_rtx._config import RTXConfig, flatten
from lightning_rtx._errors import ConfigError
from lightning_rtx._ring.codecs.select import codec_for
from lightning_rtx._ring.hook import parameter_facts
from lightning_rtx._ring.peers import Peers, duration

# Starting the other ranks may take longer than a short timeout meant for training.
_START_SECONDS = 300.0
# Nothing overlaps the last bucket, and each bucket has a fixed cost. torch.compile needs the least.
_BUCKETS, _LEAST_BUCKET_MB, _MOST_BUCKET_MB = 4, 1, 8


@contextlib.contextmanager
def starting_group(config: RTXConfig) -> Iterator[timedelta]:
    """Gives the timeout with which the block is to start the default group."""
    was_started = dist.is_initialized()
    yield duration(max(config.ring.timeout, _START_SECONDS))
    if dist.is_initialized() and not was_started:
        dist.distributed_c10d._set_pg_timeout(duration(config.ring.timeout))


def warn_of_shared_store() -> None:
    restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    if restarts and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        warnings.warn(
            "If this job is to grow or shrink, start torchrun with the variable "
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1. Without it, a restart can hang.",
            stacklevel=1,
        )


def require_same_run(
    config: RTXConfig, module: nn.Module, device: torch.device, **facts: object
) -> None:
    """Before DDP's own comparison, which raises on some ranks and leaves the others waiting."""
    assert dist.group.WORLD is not None
    peers = Peers(dist.group.WORLD, max(config.ring.timeout, _START_SECONDS))
    peers.require_same({**flatten(config), **facts, **parameter_facts(module)}, device)


def ddp_arguments(given: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
    """DDP's keywords for use with the ring. The user's own win."""
    defaults: dict[str, Any] = {"gradient_as_bucket_view": True}
    if not given.get("bucket_cap_mb_list"):
        trained = (
            p for p in module.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)
        )
        share = round(sum(p.numel() * p.itemsize for p in trained) / 2**20 / _BUCKETS)
        defaults["bucket_cap_mb"] = min(max(share, _LEAST_BUCKET_MB), _MOST_BUCKET_MB)
    return defaults | dict(given)


def refuse_other_hook(name: str) -> ConfigError:
    return ConfigError(
        f"{name} cannot be used with the ring, which is DDP's one communication hook. Remove it, "
        "or set ring.enable to false."
    )


def refuse_static_accumulation(ddp_kwargs: Mapping[str, Any], accumulation: int) -> None:
    if ddp_kwargs.get("static_graph") and accumulation > 1:
        raise ConfigError(
            f"static_graph=True cannot be combined with an accumulation of {accumulation}: torch's "
            "DDP fails on that pair. Drop one of them."
        )


def start_line(
    config: RTXConfig, size: int, device: torch.device, precision: str, plan: object
) -> str:
    codec = "exact" if config.ring.compression == "none" else config.ring.compression
    if not config.ring.enable:
        ring = "ring off, DDP's own all-reduce"
    elif size == 1:
        ring = f"{codec} ring with nothing to send"
    else:
        ring = f"{codec} ring on {codec_for(device).name} kernels"
    line = f"{size} rank{'s' * (size > 1)} on {device.type}, {ring}, precision {precision}"
    return f"lightning-rtx: {line}" + (f", {plan}" if plan else "")
