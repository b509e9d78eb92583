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

from lightning_rtx._comm.codecs.select import codec_for
from lightning_rtx._comm.communicator import Communicator, duration
from lightning_rtx._comm.hook import parameter_facts
from lightning_rtx._comm.ring import Ring
from lightning_rtx._config import RTXConfig, flatten
from lightning_rtx._errors import ConfigError

# Starting the other ranks may take longer than a short timeout meant for training.
_START_SECONDS = 300.0
# Nothing overlaps the last bucket, and each bucket has a fixed cost. torch.compile needs the least.
_BUCKETS, _LEAST_BUCKET_MB, _MOST_BUCKET_MB = 4, 1, 8
_BUCKET_MB, _BUCKET_NUMEL = "ring.bucket_mb", "sharding.grad_bucket_size_numel"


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
    comm = Communicator(dist.group.WORLD, max(config.ring.timeout, _START_SECONDS))
    comm.require_same({**flatten(config), **facts, **parameter_facts(module)}, device)


def share_state(module: nn.Module, world_size: int) -> None:
    """Give all ranks the first one's weights, where DDP will do that only later."""
    for tensor in (*module.parameters(), *module.buffers()) if world_size > 1 else ():
        dist.broadcast(values := tensor.detach().contiguous(), 0)
        tensor.data.copy_(values)


def ring_for(config: RTXConfig, group: Any) -> Ring:
    fields = config.ring.model_dump(exclude={"bucket_mb"})
    if config.sharding.enable and config.sharding.stage == 1:  # whose transfers are the ring's own
        fields["streams"] = max(fields["streams"], config.sharding.grad_comm_stream_num)
    return Ring(group, **fields)


def set_buckets(config: RTXConfig, ddp_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that size the gradients' buckets, and are given."""
    sharding = config.sharding
    numel = sharding.grad_bucket_size_numel if sharding.enable else 1
    found = {name: ddp_kwargs.get(name) for name in ("bucket_cap_mb", "bucket_cap_mb_list")}
    found |= {_BUCKET_MB: config.ring.bucket_mb, _BUCKET_NUMEL: numel > 1 and numel}
    return {name: value for name, value in found.items() if value}


def ddp_arguments(config: RTXConfig, given: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
    """DDP's keywords, with the user's own `given`."""
    sizes = set_buckets(config, given)
    trained = [p for p in module.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]
    nbytes, numel = sum(p.numel() * p.itemsize for p in trained), sum(p.numel() for p in trained)
    values = list(sizes.values())
    if sizes.keys() & {_BUCKET_MB, _BUCKET_NUMEL} and values.count(values[0]) < len(values):
        settings = " conflicts with ".join(f"{name}={value}" for name, value in sizes.items())
        raise ConfigError(f"{settings}. Set the bucket size in one place.")
    ours: dict[str, Any] = {"gradient_as_bucket_view": True} if config.ring.enable else {}
    if _BUCKET_NUMEL in sizes:
        ours["bucket_cap_mb"] = sizes[_BUCKET_NUMEL] * nbytes / max(numel, 1) / 2**20
    elif _BUCKET_MB in sizes:
        ours["bucket_cap_mb"] = sizes[_BUCKET_MB]
    elif config.ring.enable and not sizes:
        share = round(nbytes / 2**20 / _BUCKETS)
        ours["bucket_cap_mb"] = min(max(share, _LEAST_BUCKET_MB), _MOST_BUCKET_MB)
    return ours | {name: value for name, value in given.items() if value is not None}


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
    if config.sharding.enable and min(config.sharding.degree, size) > 1:
        line += f", sharding stage {config.sharding.stage}"
    return f"lightning-rtx: {line}" + (f", {plan}" if plan else "")
