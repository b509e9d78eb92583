"""A precision and the amp fields that go with it, as every front end takes them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_rtx._compat.autograd import grad_scaler_arguments
from lightning_rtx._config import AmpConfig, changed, merge, precision_for
from lightning_rtx._errors import ConfigError
from lightning_rtx._session import Amp, RunState

PRECISIONS = ("16-mixed", "bf16-mixed", "bf16-true", "32-true")

_STOCK_FIELDS = {  # GradScaler's argument: its default, and our field
    "init_scale": (2.0**16, "init_loss_scaling"),
    "growth_factor": (2.0, "incr_ratio"),
    "backoff_factor": (0.5, "decr_ratio"),
    "growth_interval": (2000, "incr_every_n_steps"),
}


@dataclass(frozen=True)
class Given:
    """The amp fields that were given `to` a component, beside those in the config."""

    to: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    implied: Mapping[str, Any] = field(default_factory=dict)
    """These yield to the config."""


def check_precision(precision: object) -> None:
    if precision not in PRECISIONS:
        raise ConfigError(
            f"The precision {precision!r} is not allowed with lightning-rtx. Use one of "
            f"{', '.join(PRECISIONS)}."
        )


def configure(state: RunState, flag: str, config: AmpConfig, given: Given) -> Amp:
    """Join a front end's `flag` with the amp settings, and set the loss scale up for the result."""
    stated = changed(merge(config, given.fields, given.to))
    amp = AmpConfig(**{**given.implied, **stated, **given.fields})
    if "enable" in given.fields and not amp.enable and flag != "32-true":
        raise ConfigError(f"amp.enable=False conflicts with the precision {flag!r} of {given.to}.")
    precision = precision_for(flag, amp)
    state.set_config(amp, is_enabled=precision == "16-mixed")
    return Amp(amp, precision)


def like_stock(to: str, arguments: Mapping[str, Any]) -> Given:
    """Return the fields that make our scaler follow a `GradScaler` with these arguments."""
    if not arguments.get("enabled", True):
        return Given(to, {"init_loss_scaling": 1.0, "use_dynamic_loss_scaling": False})
    fields = {_STOCK_FIELDS[name][1]: arguments[name] for name in arguments.keys() & _STOCK_FIELDS}
    implied = {ours: default for default, ours in _STOCK_FIELDS.values()}
    highest = max(fields.get("init_loss_scaling", 0), AmpConfig().max_loss_scaling)
    return Given(to, fields, implied | {"decr_every_n_nan_or_inf": 1, "max_loss_scaling": highest})


def like_scaler(to: str, scaler: torch.amp.GradScaler | None) -> Given:
    """As `like_stock`, for a `GradScaler`. One with only defaults says just that fp16 is wanted."""
    found = grad_scaler_arguments(scaler) if scaler else {}
    if scaler is None or (found.pop("device") == "cuda" and not torch.cuda.is_available()):
        return Given(to)
    if not scaler.is_enabled():
        return like_stock(to, {"enabled": False})
    arguments = {name: value for name, value in found.items() if value != _STOCK_FIELDS[name][0]}
    return like_stock(to, arguments) if arguments else Given(to)
