"""The scaler's state as it is stored: plain numbers, in a superset of `GradScaler`'s keys."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning_rtx._errors import ConfigError, RTXError
from lightning_rtx._step.rule import Scale
from lightning_rtx._step.skips import Skips

_FORMAT = 1


def dump(scale: Scale, normaliser: float | None, skips: Skips) -> dict[str, Any]:
    return {
        "format": _FORMAT,
        "scale": scale.value,
        "growth_factor": scale.rule.incr_ratio,
        "backoff_factor": scale.rule.decr_ratio,
        "growth_interval": scale.rule.incr_every_n_steps,
        "_growth_tracker": scale.clean_steps,
        "is_active": scale.is_active,
        "fixed_at": _fixed_at(scale),
        "overflows": scale.overflows,
        "reference_weight": normaliser,
        "skipped_steps": skips.total,
        "last_step_skipped": skips.last,
        "incurable_skips": sorted(map(list, skips.at_min_scale.items())),
    }


def load(state: Mapping[str, Any], scale: Scale) -> tuple[Scale, float | None, Skips]:
    """The settings stay those of `scale`: a user who changes one on resume wants it to act."""
    skips = Skips()
    try:
        if (found := state.get("format", _FORMAT)) > _FORMAT:
            raise RTXError(
                f"The loss scaler's state has format {found}, and this version reads up to "
                f"{_FORMAT}. Upgrade lightning-rtx."
            )
        # A disabled GradScaler saves nothing. The 1 of a run outside fp16 is no scale to keep.
        has_scale = bool(state) and state.get("is_active", True)
        if has_scale and _fixed_at(scale) in (None, state.get("fixed_at")):
            scale = scale.moved_to(as_scale(state["scale"]))
            counts = int(state.get("_growth_tracker", 0)), int(state.get("overflows", 0))
            scale = replace(scale, clean_steps=counts[0], overflows=counts[1])
        skips.total = int(state.get("skipped_steps", 0))
        skips.last = bool(state.get("last_step_skipped", False))
        skips.at_min_scale = Counter(dict(state.get("incurable_skips", ())))
        normaliser = state.get("reference_weight")
        return scale, normaliser and float(normaliser), skips
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(
            f"This is not the state of a LossScaler or a GradScaler ({error!r}): {state!r:.200}"
        ) from None


def _fixed_at(scale: Scale) -> float | None:
    return None if scale.rule.use_dynamic_loss_scaling else scale.rule.init_loss_scaling


def as_scale(given: Any) -> float:
    try:
        value = float(given)
    except (TypeError, ValueError, RuntimeError):
        value = math.nan
    if math.isnan(value):
        raise ConfigError(f"A loss scale of {given!r} is not allowed: give one number, not NaN.")
    return value
