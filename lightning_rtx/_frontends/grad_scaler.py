"""`GradScaler`'s own attributes, for code that reads or patches them."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState

from lightning_rtx._compat.autograd import grad_scaler_arguments
from lightning_rtx._session import RunState, Session


def _setting(field: str, **implied: Any) -> Any:
    """Make a property for a field of the `amp` section. Setting it also sets the `implied` ones."""

    def get(self: "GradScalerAttributes") -> Any:
        return getattr(self._state.rule, field)

    def put(self: "GradScalerAttributes", value: Any) -> None:
        self._state.change_rule(**{field: value}, **implied)

    return property(get, put)


class GradScalerAttributes(GradScaler):
    """A `GradScaler` whose state is that of a run. Its getters and setters work as they are."""

    _state: RunState
    _session: Session
    _growth_factor = _setting("incr_ratio")
    _backoff_factor = _setting("decr_ratio", decr_every_n_nan_or_inf=1)
    _growth_interval = _setting("incr_every_n_steps")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "update":  # which a stock framework calls at each step
            self._state.move_scale_through(self)

    def _copy_settings(self, other: GradScaler) -> None:
        """Take the settings of a stock scaler that a script puts in the place of this one."""
        self._enabled = other.is_enabled()
        if other.is_enabled():
            found = grad_scaler_arguments(other)
            self._growth_factor = found["growth_factor"]
            self._backoff_factor = found["backoff_factor"]
            self._growth_interval = found["growth_interval"]
            self._scale = other.get_scale()

    @property
    def _scale(self) -> Tensor:
        return self._state.scale_tensor()

    @_scale.setter
    def _scale(self, value: Any) -> None:
        self._state.sync_scale_tensor()
        if value is not None:
            self._state.force_scale(value)

    @property
    def _init_scale(self) -> float:
        return self._state.rule.init_loss_scaling if self._state.is_scaling else 1.0

    @_init_scale.setter
    def _init_scale(self, value: float) -> None:
        if not self._state.steps:
            self._scale = value

    @property
    def _enabled(self) -> bool:
        return self._state.is_scaling

    @_enabled.setter
    def _enabled(self, is_enabled: bool) -> None:
        if not is_enabled:
            self._state.change_rule(use_dynamic_loss_scaling=False)
            self._scale = 1.0

    @property
    def _growth_tracker(self) -> Tensor:
        return torch.tensor(self._init_growth_tracker, dtype=torch.int32, device="cpu")

    @_growth_tracker.setter
    def _growth_tracker(self, steps: Any) -> None:
        self._state.set_clean_steps(0 if steps is None else int(steps))

    @property
    def _init_growth_tracker(self) -> int:  # type: ignore[override]
        return self._state.clean_steps

    @property
    def _device(self) -> str:  # type: ignore[override]
        return self._session.world.device.type

    @property
    def _per_optimizer_states(self) -> dict[int, dict[str, Any]]:  # type: ignore[override]
        """For each optimizer on whose gradients the ranks have agreed, whether they overflowed."""
        device = self._session.world.device
        found: dict[int, dict[str, Any]] = defaultdict(
            lambda: {"stage": OptState.READY, "found_inf_per_device": {}}
        )
        for optimizer, has_overflowed in self._session.overflows().items():
            found[id(optimizer)] = {
                "stage": OptState.UNSCALED,
                "found_inf_per_device": {device: torch.tensor(float(has_overflowed), device="cpu")},
            }
        return found


def absorbs_assigned_scaler(owner: object, name: str, value: object) -> bool:
    """If a script puts a stock scaler in the place of ours, ours takes its settings and stays."""
    ours = vars(owner).get("scaler") if name == "scaler" else None
    if not isinstance(ours, GradScalerAttributes) or isinstance(value, GradScalerAttributes):
        return False
    if isinstance(value, GradScaler):
        ours._copy_settings(value)
    elif value is None:
        ours._enabled = False
    return isinstance(value, GradScaler | None)
