"""Check the keywords of `RTXStrategy`. DDPStrategy would swallow a misspelt one."""

import inspect
from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._config import RTXConfig, unknown_name
from lightning_rtx._errors import ConfigError

_HOOK_ARGUMENTS = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")

# Smaller than DDP's 25, since nothing overlaps the last bucket. docs/benchmarks.md has the sweep.
_BUCKET_MB = 8


def check_names(given: dict[str, Any]) -> None:
    known = {
        *inspect.signature(DDPStrategy).parameters,
        *inspect.signature(DistributedDataParallel).parameters,
    } - {"kwargs", "module", "device_ids"}
    for name in sorted(given.keys() - known):
        for section, fields in RTXConfig().to_dict().items():
            if name == section or name in fields:
                inner = "..." if name == section else f"{{'{name}': {given[name]!r}}}"
                raise ConfigError(
                    f"'{name}' belongs in the config: RTXStrategy({{'{section}': {inner}}})."
                )
        raise unknown_name("RTXStrategy argument", name, sorted(known))


def refuse_other_hooks(given: dict[str, Any]) -> None:
    for name in _HOOK_ARGUMENTS:
        if given.get(name) is not None:
            raise ConfigError(
                f"{name} cannot be used with the ring, which is DDP's one communication hook. "
                "Remove it, or set ring.enable to false."
            )


def tuned_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """DDP's keywords for use with the ring. The user's own win."""
    defaults: dict[str, Any] = {"gradient_as_bucket_view": True}
    if not given.get("bucket_cap_mb_list"):
        defaults["bucket_cap_mb"] = _BUCKET_MB
    return defaults | given
