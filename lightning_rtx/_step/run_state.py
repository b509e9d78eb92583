"""The small value that outlives a `Session`, and the form in which it is stored."""

import math
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_rtx._comm import Communicator, Residuals
from lightning_rtx._config import CASTING_FIELDS, AmpConfig, check
from lightning_rtx._config.storage import FORMAT, check_format
from lightning_rtx._errors import ConfigError
from lightning_rtx._step.counts import Counts
from lightning_rtx._step.decision import Outcome, Request, Skips, StepDecision
from lightning_rtx._step.rule import Scale

_RESIDUALS, _FACTOR = "residuals", "residual_factor"
_BAD_LOSSES_IN_A_ROW = 8


@dataclass
class RunState:
    """The loss scale, the counters and the residuals of error feedback."""

    scale: Scale = field(default_factory=lambda: Scale.start(AmpConfig()))
    normaliser: float | None = None
    """The loss normaliser that suited the `num_items` of the last step, if it had any."""
    skips: Skips = field(default_factory=Skips)
    steps: int = 0
    residuals: Residuals = field(default_factory=Residuals)
    has_stepped_apart: bool = False
    """Whether a rank has stepped a prepared model on gradients of its own, since the last load."""
    configured: AmpConfig | None = None
    """The rule before the script has changed it through the scaler, if it has."""
    patched_scaler: Callable[[], Any] | None = None
    """A weak reference to a scaler whose `update` the script has replaced."""
    due_update: Callable[[], None] | None = None
    """While that replacement runs, what the original `update` is to do."""
    _shown: tuple[Tensor, float] | None = None
    """A tensor of the scale that the script holds, and the value that we last gave it."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy is outside the run. It has the same scale and counters, and no residuals."""
        return vars(self) | {"residuals": Residuals(), "patched_scaler": None, "due_update": None}

    @property
    def is_scaling(self) -> bool:
        """Whether losses are multiplied by the scale, as they are in fp16."""
        return self.scale.is_active

    @property
    def rule(self) -> AmpConfig:
        return self.scale.rule

    @property
    def clean_steps(self) -> int:
        """The steps since the scale last moved."""
        return self.scale.clean_steps

    @property
    def skipped_steps(self) -> int:
        return self.skips.total

    @property
    def last_step_skipped(self) -> bool:
        return self.skips.last

    def get_scale(self) -> float:
        self.sync_scale_tensor()
        return self.scale.value

    def set_scale(self, given: Any) -> None:
        """Set the scale, clamped to its bounds."""
        self.sync_scale_tensor()
        self.scale = self.scale.moved_to(as_scale(given))

    def set_clean_steps(self, steps: int) -> None:
        self.scale = replace(self.scale, clean_steps=steps)

    def clear_residuals(self) -> None:
        self.residuals.clear()

    def move_scale_through(self, scaler: object) -> None:
        """From now on, call the scaler's `update`, which the script has replaced, at each batch."""
        self.patched_scaler = weakref.ref(scaler)

    def run_due_update(self) -> bool:
        """If that replacement has called the original `update`, move the scale and return true."""
        if self.due_update is not None:
            self.due_update()
        return self.due_update is not None

    def set_config(self, amp: AmpConfig, *, is_enabled: bool) -> None:
        """Scale by these settings. If they are those of the last run, the scale stays."""
        check(amp)
        rule = AmpConfig(**amp.model_dump(exclude={*CASTING_FIELDS, "enable"}), enable=is_enabled)
        if dict(rule) != dict(self.configured or self.scale.rule):
            self.scale, self.configured = Scale.start(rule), None

    def change_rule(self, **fields: Any) -> None:
        self.configured = self.configured or self.scale.rule
        self.scale = replace(self.scale, rule=self.scale.rule.model_copy(update=fields))

    def force_scale(self, given: Any) -> None:
        """Set the scale as a script sets `GradScaler`'s, which knows no bounds."""
        value = as_scale(given)
        if self.scale.is_active:
            self.scale = replace(self.scale, value=value)

    def scale_tensor(self) -> Tensor:
        """The scale, as a tensor that the script may edit in place."""
        self._shown = self._shown or (torch.zeros((), dtype=torch.float32, device="cpu"), 0.0)
        self.sync_scale_tensor()
        return self._shown[0]

    def sync_scale_tensor(self) -> None:
        """Take over an edit of that tensor, or else give it the present scale."""
        if self._shown is not None:
            tensor, given = self._shown
            if tensor.item() != given:
                self.force_scale(tensor)
            self._shown = tensor, tensor.data.fill_(self.scale.value).item()

    def end_batch(self, decisions: Sequence[StepDecision], *, is_from_scaler: bool = False) -> None:
        """Move the scale and the normaliser once, however many optimizers have stepped."""
        scaler = self.patched_scaler and self.patched_scaler()
        if scaler is None or is_from_scaler or not self.scale.is_active:
            self._move_scale(decisions)
        else:
            self.due_update = partial(self._move_scale, decisions)
            try:
                scaler.update()
            finally:
                self.due_update = None
        seen = Counts.total(d.total for d in decisions if d.is_clean or d.total.out_of_range)
        if seen.weight:
            self.normaliser = seen.normaliser if seen.stated else None
        self.steps += 1

    def _move_scale(self, decisions: Sequence[StepDecision]) -> None:
        self.sync_scale_tensor()
        # Where each step has a fully masked micro-batch, a loss that is NaN hides a true overflow.
        may_hide = max(self.skips.at_min_scale.values(), default=0) > _BAD_LOSSES_IN_A_ROW
        kinds = {Outcome.OVERFLOW, Outcome.BAD_LOSS} if may_hide else {Outcome.OVERFLOW}
        # An overflow that a jump in the weights explains moves the normaliser, and not the scale.
        if any(
            (each.outcome in kinds and not each.total.out_of_range)
            or Request.OVERFLOW in each.requests
            for each in decisions
        ):
            self.scale = self.scale.adjust(overflowed=True)
        elif all(each.is_clean for each in decisions):
            self.scale = self.scale.adjust(overflowed=False)
        self.sync_scale_tensor()

    def numbers(self) -> dict[str, Any]:
        """The scaler's state as plain numbers, under a superset of `GradScaler`'s keys."""
        self.sync_scale_tensor()
        scale, skips = self.scale, self.skips
        return {
            "format": FORMAT,
            "scale": scale.value,
            "growth_factor": scale.rule.incr_ratio,
            "backoff_factor": scale.rule.decr_ratio,
            "growth_interval": scale.rule.incr_every_n_steps,
            "_growth_tracker": scale.clean_steps,
            "is_active": scale.is_active,
            "fixed_at": self._fixed_at,
            "overflows": scale.overflows,
            "reference_weight": self.normaliser,
            "skipped_steps": skips.total,
            "last_step_skipped": skips.last,
            "incurable_skips": sorted(map(list, skips.at_min_scale.items())),
        }

    def scaler_state(self, world: Communicator, *, gathers: bool) -> dict[str, Any]:
        """The numbers, and a list with each rank's residuals or None.

        With `gathers`, all ranks call this together and rank 0 gets the residuals of all.
        Otherwise a rank has only its own.
        """
        if not self.residuals:  # on all ranks or on none
            return self.numbers()
        mine = self.residuals.on_host()
        ranks = world.gather_object(mine) if gathers else None
        ranks = ranks or [mine if rank == world.rank else None for rank in range(world.size)]
        return self.numbers() | {_RESIDUALS: ranks, _FACTOR: self.residuals.factor}

    def load_scaler_state(self, saved: Mapping[str, Any], world: Communicator) -> None:
        """Read our state or `GradScaler`'s. The settings stay, so that a changed one acts."""
        scale = self.scale
        try:
            check_format("The loss scaler's state", saved.get("format", FORMAT))
            # A disabled GradScaler saves nothing. The 1 of a run outside fp16 is no scale to keep.
            has_scale = bool(saved) and saved.get("is_active", True)
            if has_scale and self._fixed_at in (None, saved.get("fixed_at")):
                scale = replace(
                    scale.moved_to(as_scale(saved["scale"])),
                    clean_steps=int(saved.get("_growth_tracker", 0)),
                    overflows=int(saved.get("overflows", 0)),
                )
            skips = Skips(
                int(saved.get("skipped_steps", 0)),
                bool(saved.get("last_step_skipped", False)),
                Counter(dict(saved.get("incurable_skips", ()))),
            )
            normaliser = float(saved.get("reference_weight") or 0) or None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ConfigError(
                f"This is not the state of a LossScaler or a GradScaler ({error!r}): {saved!r:.200}"
            ) from None
        self.scale, self.skips, self.normaliser = scale, skips, normaliser
        if ranks := saved.get(_RESIDUALS):
            if ranks[world.rank] is None if len(ranks) == world.size else None in ranks:
                warnings.warn(
                    "The scaler's state lacks some ranks' residuals, so one step's rounding error "
                    "is not fed back. To keep it, let every rank save its state.",
                    stacklevel=1,
                )
            self.residuals.load(ranks, saved.get(_FACTOR), world.rank, world.size)

    @property
    def _fixed_at(self) -> float | None:
        rule = self.scale.rule
        return None if rule.use_dynamic_loss_scaling else rule.init_loss_scaling


def as_scale(given: Any) -> float:
    try:
        value = float(given)
    except (TypeError, ValueError, RuntimeError):
        value = math.nan
    if math.isnan(value):
        raise ConfigError(f"A loss scale of {given!r} is not allowed: give one number, not NaN.")
    return value
