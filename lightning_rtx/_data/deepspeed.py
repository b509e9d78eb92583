"""DeepSpeed's planning interface, and its contract with cluster schedulers."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

from lightning_rtx._config import ElasticityConfig
from lightning_rtx._config.deepspeed import DEFAULT_VERSION, read_elasticity
from lightning_rtx._data.planner import Planner
from lightning_rtx._errors import ElasticityConfigError

_SCHEDULER_VARIABLE = "DEEPSPEED_ELASTICITY_CONFIG"
_FIRST_ELASTIC_RELEASE = (0, 3, 8)


def compute_elastic_config(
    ds_config: Mapping[str, Any],
    target_deepspeed_version: str | None = None,
    world_size: int = 0,
    return_microbatch: bool = False,
) -> tuple[int, list[int]] | tuple[int, list[int], int]:
    """DeepSpeed's function: the global batch and its valid world sizes.

    With a `world_size` or `return_microbatch`, the micro batch comes third. Version 0.2, the
    default here, needs a world size: the argument, or the variable `WORLD_SIZE`.
    """
    if not isinstance(ds_config, Mapping) or "elasticity" not in ds_config:
        raise ElasticityConfigError(
            f"ds_config={ds_config!r:.80} is not allowed: it needs an 'elasticity' block."
        )
    config, unknown = read_elasticity(ds_config)
    if not config.enabled:
        raise ElasticityConfigError("elasticity.enabled=False is not allowed here: set it to true.")
    if unknown:
        warnings.warn(
            f"These settings are unknown, and ignored: {', '.join(unknown)}.", stacklevel=2
        )
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 0:
        raise ElasticityConfigError(f"world_size={world_size!r} is not allowed: give 0 or more.")
    _check_target(target_deepspeed_version)
    check_scheduler(config)
    planner = Planner.of(config)
    if not (world_size or return_microbatch or config.version == DEFAULT_VERSION):
        return planner.batch, planner.valid_sizes()
    plan = planner.plan(world_size or _launched_world_size())
    if not (world_size or return_microbatch):
        return planner.batch, plan.valid_world_sizes
    micro = plan.micro_batch_size
    if not (world_size or config.prefer_larger_batch) and config.version == DEFAULT_VERSION:
        # On this path alone, DeepSpeed takes the first size in the list that fits.
        share = micro * plan.accumulation_steps
        micro = next(size for size in config.micro_batch_sizes or [micro] if share % size == 0)
    return planner.batch, plan.valid_world_sizes, micro


def check_scheduler(config: ElasticityConfig) -> None:
    """A scheduler that planned with other settings would hand out world sizes that do not fit."""
    text = os.environ.get(_SCHEDULER_VARIABLE)
    if not text:
        return
    try:
        block = dict(json.loads(text))
        block = dict(block.get("elasticity", block))
        planned, _ = read_elasticity({"elasticity": block})
    except (TypeError, ValueError) as error:
        raise ElasticityConfigError(
            f"{_SCHEDULER_VARIABLE} must hold an elasticity block as JSON: {error}"
        ) from None
    if "version" not in block and config.version is None:
        planned.version = None  # both sides left it unsaid
    for name in ("max_train_batch_size", "micro_batch_sizes", "version"):
        ours, theirs = getattr(config, name), getattr(planned, name)
        if (
            (set(ours) != set(theirs))
            if name.endswith("sizes") and ours and theirs
            else ours != theirs
        ):
            raise ElasticityConfigError(
                f"elasticity.{name}={ours} is not allowed: the cluster scheduler planned with "
                f"{theirs}, by {_SCHEDULER_VARIABLE}. They must be the same."
            )


def _check_target(version: str | None) -> None:
    found = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", str(version))
    if version is None or (found and tuple(map(int, found.groups("0"))) >= _FIRST_ELASTIC_RELEASE):
        return
    raise ElasticityConfigError(
        f"target_deepspeed_version={version!r} is not allowed: give 0.3.8 or later, or None."
    )


def _launched_world_size() -> int:
    text = os.environ.get("WORLD_SIZE", "")
    if not text.isdecimal() or not int(text):
        raise ElasticityConfigError(
            "Elasticity version 0.2, and a micro batch, need a world size. Pass world_size, or set "
            f"WORLD_SIZE, which is now {text or 'unset'}."
        )
    return int(text)
