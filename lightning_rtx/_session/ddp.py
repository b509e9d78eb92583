"""How DDP is set up, and what a script gets in its place where it comes late or not at all."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._comm import Communicator, gradient_bytes
from lightning_rtx._compat import ddp as private
from lightning_rtx._compat.distributed import can_count_uses, names_ignored_by_ddp
from lightning_rtx._config import RTXConfig
from lightning_rtx._errors import ConfigError

# Nothing overlaps the last bucket, and each bucket has a fixed cost. torch.compile needs the least.
# A card computes many times more bytes of gradients than a processor in the time of one call.
_BUCKETS = {"cpu": 4, "cuda": 8}
_LEAST_BUCKET_MB = {"cpu": 1, "cuda": 8}
_MOST_BUCKET_MB = {"cpu": (8, 16, 32), "cuda": (64, 96, 128)}
"""On up to 2, up to 4, and more ranks. A message is a bucket divided by their number."""
_CPU = torch.device("cpu")
BUCKET_MB, _BUCKET_NUMEL = "ring.bucket_mb", "sharding.grad_bucket_size_numel"


def bucket_settings(config: RTXConfig, ddp_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the settings that size the gradients' buckets which the user has given."""
    sharding = config.sharding
    numel = sharding.grad_bucket_size_numel if sharding.enable else 1
    found = {name: ddp_kwargs.get(name) for name in ("bucket_cap_mb", "bucket_cap_mb_list")}
    found |= {BUCKET_MB: config.ring.bucket_mb, _BUCKET_NUMEL: numel > 1 and numel}
    return {name: value for name, value in found.items() if value}


def ddp_arguments(
    config: RTXConfig,
    given: Mapping[str, Any],
    module: nn.Module,
    device: torch.device,
    world_size: int,
) -> dict[str, Any]:
    """DDP's keywords: our defaults, under those that the user has `given`."""
    sizes = bucket_settings(config, given)
    trained = [p for p in module.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]
    nbytes, numel = gradient_bytes(trained), sum(p.numel() for p in trained)
    values = list(sizes.values())
    if sizes.keys() & {BUCKET_MB, _BUCKET_NUMEL} and values.count(values[0]) < len(values):
        settings = " conflicts with ".join(f"{name}={value}" for name, value in sizes.items())
        raise ConfigError(f"{settings}. Set the bucket size in one place.")
    can_hide_views = config.ring.enable and can_count_uses()
    ours: dict[str, Any] = {"gradient_as_bucket_view": True} if can_hide_views else {}
    if _BUCKET_NUMEL in sizes:
        ours["bucket_cap_mb"] = sizes[_BUCKET_NUMEL] * nbytes / max(numel, 1) / 2**20
    elif BUCKET_MB in sizes:
        ours["bucket_cap_mb"] = sizes[BUCKET_MB]
    elif config.ring.enable and not sizes:
        kind = "cuda" if device.type == "cuda" else "cpu"
        least, most = _LEAST_BUCKET_MB[kind], _MOST_BUCKET_MB[kind]
        share = round(nbytes / 2**20 / _BUCKETS[kind])
        cap = ours["bucket_cap_mb"] = min(
            max(share, least), most[(world_size > 2) + (world_size > 4)]
        )
        caps = _shrinking(
            [p.numel() * p.itemsize / 2**20 for p in trained], cap, max(cap / 4, least)
        )
        if len(set(caps)) > 1 and private.takes_bucket_list():
            # Unless DDP reorders its buckets, it fills them from the model's first parameter on.
            is_reordered = given.get("static_graph") or not given.get("find_unused_parameters")
            ours["bucket_cap_mb_list"] = caps if is_reordered else sorted(set(caps))
    return ours | {name: value for name, value in given.items() if value is not None}


def _shrinking(sizes: Sequence[float], most: float, least: float) -> list[float]:
    """Give each bucket's limit, so that they halve towards the end of backward.

    `sizes` are those of the parameters, whose gradients come in about the reverse order. The first
    is left out: it is often an embedding, and is in the last bucket however large it is.
    """
    limits: list[float] = []
    left, room = sum(sizes[1:]), 0.0
    for size in reversed(sizes[1:]):
        if room <= 0:
            room = min(most, max(least, left / 2))
            limits.append(room)
        room, left = room - size, left - size
    return [*limits, least]


def shares_buffers(ddp_kwargs: Mapping[str, Any]) -> bool:
    """Whether DDP would broadcast buffers before each forward. The newer keyword counts first."""
    given = (ddp_kwargs.get(name) for name in ("forward_sync_buffers", "broadcast_buffers"))
    return next((bool(value) for value in given if value is not None), True)


def check_no_other_hook(config: RTXConfig, **hooks: object) -> None:
    """`hooks` are a front end's own arguments that would register a communication hook."""
    for name, hook in hooks.items():
        if hook is not None and config.ring.enable:
            raise ConfigError(
                f"{name} cannot be used with the ring, which is DDP's one communication hook. "
                "Remove it, or set ring.enable to false."
            )


def check_static_graph(static_graph: object, accumulation: int | str) -> None:
    if static_graph and accumulation != 1:
        raise ConfigError(
            f"static_graph=True cannot be combined with an accumulation of {accumulation}: torch's "
            "DDP fails on that pair. Drop one of them."
        )


def _public_attributes(
    module: nn.Module, device: torch.device, ddp_kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the attributes of a DDP with these keywords. It has no reducer, and no logger."""
    signature = inspect.signature(DistributedDataParallel).parameters
    keywords = {name: each.default for name, each in signature.items() if name != "module"}
    keywords |= {name: value for name, value in ddp_kwargs.items() if value is not None}
    comm, ignored = Communicator.of(), set(names_ignored_by_ddp(module))
    buffers = {name: each for name, each in module.named_buffers() if name not in ignored}
    card = None if device.type == "cpu" else device.index
    return keywords | {
        "device": device,
        "device_type": device.type,
        "device_ids": None if card is None else [card],
        "output_device": card,
        "is_multi_device_module": False,
        "process_group": keywords["process_group"] or getattr(comm, "group", None),
        "parameters_to_ignore": ignored,
        "broadcast_buffers": shares_buffers(ddp_kwargs),
        "forward_sync_buffers": shares_buffers(ddp_kwargs),
        "require_forward_param_sync": True,
        "modules_buffers": list(buffers.values()),
        "named_module_buffers": buffers,
        "bucket_bytes_cap": int((keywords["bucket_cap_mb"] or 25) * 2**20),
        "bucket_bytes_cap_default": keywords["bucket_cap_mb"] is None,
        "bucket_bytes_cap_list": [
            int(mb * 2**20) for mb in keywords.get("bucket_cap_mb_list") or ()
        ],
        "broadcast_bucket_size": 250 << 20,
        "use_side_stream_for_tensor_copies": True,
        "reducer": None,
        "logger": None,
    }


class LazyDDP(DistributedDataParallel):
    """A wrapper whose real DDP is made after tuning, or never if sharding takes its place.

    It is of DDP's class, so that `module`, `no_sync` and the frameworks' unwrapping go on working.
    """

    def __init__(
        self,
        module: nn.Module,
        device: torch.device = _CPU,
        ddp_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """A pickle of 0.2.0 gives only the module."""
        nn.Module.__init__(self)
        self.module = module
        self.at_first_batch: Callable[[Any, Any], None] | None = None
        self._ddp: list[DistributedDataParallel] = []
        """In a list it is no submodule, whose keys would come twice."""
        self._syncs = True
        vars(self).update(_public_attributes(module, device, ddp_kwargs or {}))

    @property
    def require_backward_grad_sync(self) -> bool:
        return self._syncs

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, syncs: bool) -> None:
        self._syncs = syncs
        for ddp in self._ddp:
            ddp.require_backward_grad_sync = syncs

    def wrap(self, ddp_kwargs: Mapping[str, Any]) -> nn.Module:
        self._ddp.append(DistributedDataParallel(self.module, self.device_ids, **ddp_kwargs))
        self._ddp[0].require_backward_grad_sync = self._syncs
        return self._ddp[0]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.at_first_batch and torch.is_grad_enabled():
            start, self.at_first_batch = self.at_first_batch, None
            start(args, kwargs)
        return (self._ddp[0] if self._ddp else self.module)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is outside the run. It is a plain module of torch's, with the same keys."""
        call = functools.partial(nn.Module.__call__, self.module)
        return nn.Module, (), vars(nn.ModuleDict({"module": self.module})) | {"forward": call}
