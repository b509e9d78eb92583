"""A precision and the amp fields that go with it, as every front end takes them."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_rtx._config import AmpConfig, check, merge, precision_for
from lightning_rtx._errors import ConfigError
from lightning_rtx._step.rule import Scale
from lightning_rtx._step.scaler import LossScaler

PRECISIONS = ("16-mixed", "bf16-mixed", "bf16-true", "32-true")

_STOCK_FIELDS = {  # GradScaler's argument: its default, and our field
    "init_scale": (2.0**16, "init_loss_scaling"),
    "growth_factor": (2.0, "incr_ratio"),
    "backoff_factor": (0.5, "decr_ratio"),
    "growth_interval": (2000, "incr_every_n_steps"),
}


def refuse_precision(precision: object) -> ConfigError:
    return ConfigError(
        f"The precision {precision!r} is not allowed with lightning-rtx. Use one of "
        f"{', '.join(PRECISIONS)}."
    )


def configure(
    scaler: LossScaler, flag: str, config: AmpConfig, fields: Mapping[str, Any], given_to: str
) -> str:
    """Set the scaler up for a front end's precision `flag`. Gives the precision to run in.

    `fields` were `given_to` a component beside the `config`. A scaler whose settings stay the same
    keeps its state.
    """
    amp = merge(config, fields, given_to)
    if "enable" in fields and not amp.enable and flag != "32-true":
        raise ConfigError(f"amp.enable=False conflicts with the precision {flag!r} of {given_to}.")
    precision = precision_for(flag, amp)
    amp.enable = precision == "16-mixed"
    check(amp)
    transaction = scaler._transaction
    if dict(amp) != dict(transaction.scale.rule):
        transaction.scale = Scale.start(amp)
    return precision


def fields_from_stock(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The amp fields that make our scaler follow a `GradScaler` with these arguments.

    One with nothing but defaults says no more than that fp16 is wanted.
    """
    if not arguments.get("enabled", True):
        return {"init_loss_scaling": 1.0, "use_dynamic_loss_scaling": False}
    given = {name: arguments.get(name, default) for name, (default, _) in _STOCK_FIELDS.items()}
    if all(given[name] == default for name, (default, _) in _STOCK_FIELDS.items()):
        return {}
    fields = {field: given[name] for name, (_, field) in _STOCK_FIELDS.items()}
    return fields | {"decr_every_n_nan_or_inf": 1}


def arguments_of(scaler: torch.amp.GradScaler) -> dict[str, Any]:
    if not scaler.is_enabled():  # as any GradScaler for CUDA is on a machine without a card
        return (
            {} if scaler._device == "cuda" and not torch.cuda.is_available() else {"enabled": False}
        )
    return {name: getattr(scaler, f"_{name}") for name in _STOCK_FIELDS}
