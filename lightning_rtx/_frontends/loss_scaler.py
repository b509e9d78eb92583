"""`LossScaler`, with which a script of plain DDP guards its steps. Each front end shows one too."""

from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_rtx._compat.old_pickles import upgraded
from lightning_rtx._config import CASTING_FIELDS, AmpConfig, changed
from lightning_rtx._errors import ConfigError
from lightning_rtx._frontends.grad_scaler import GradScalerAttributes
from lightning_rtx._frontends.ring import Ring
from lightning_rtx._session import Amp, ProcessGroup, RunState, Session, World, as_scale


class LossScaler(GradScalerAttributes):
    """Stands in for `torch.amp.GradScaler`. A step happens on every rank or on none.

    Every rank makes the same calls. They agree whenever a process group exists.

    Args:
        ring: Agree over this ring's ranks. The scaler then also knows the attached models: a skip
            restores their buffers, messages name their parameters, and error feedback works.
        group: Agree over this group, and not the default one.
        **amp_fields: The fields of the config's `amp` section. With `dtype="bfloat16"` or
            `enable=False` the scale is fixed at 1, and bad steps are still skipped.
    """

    _has_local_steps = False
    """Whether its ring has them. Another front end saves their state by itself."""

    def __init__(
        self, *, ring: Ring | None = None, group: ProcessGroup | None = None, **amp_fields: Any
    ) -> None:
        if not isinstance(ring, Ring | None) or not isinstance(group, ProcessGroup | None):
            raise ConfigError(
                f"ring={ring!r}, group={group!r} is not allowed: give a Ring, or a process group "
                "that this rank is a member of."
            )
        if ring and group and not ring._session.ring_joins(World(None, group=group)):
            raise ConfigError("ring and group join different ranks. Give one of them.")
        amp = AmpConfig(**{"enable": True, **amp_fields})
        if casting := [name for name in changed(amp) if name in CASTING_FIELDS]:
            raise ConfigError(
                f"amp.{casting[0]} is not allowed in a LossScaler, which casts nothing. Give it to "
                "RTXPrecision, RTXStrategy or RTXAccelerator."
            )
        self._state = RunState()
        self._state.set_config(amp, is_enabled=amp.enable)
        self._session = self._begin_run(ring, group)
        self._has_local_steps = ring is not None and ring._session.config.local_steps.enable

    def _begin_run(self, ring: Ring | None, group: ProcessGroup | None) -> Session:
        amp, world = Amp(AmpConfig(), "32-true"), World(None, group=group)
        return Session(None, amp, world, self._state, ring_of=ring._session if ring else None)

    @cached_property
    def _session(self) -> Session:  # type: ignore[override]
        """A front end assigns that of its run. Before that, its scaler works as a user's own."""
        return self._begin_run(None, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded(state))

    @property
    def skipped_steps(self) -> int:
        """How many optimizer steps have been skipped so far."""
        return self._state.skipped_steps

    @property
    def last_step_skipped(self) -> bool:
        """Whether the latest optimizer step was skipped. The same on all ranks."""
        return self._state.last_step_skipped

    @property
    def should_stop(self) -> bool:
        """Whether any rank has got SIGTERM. It turns true on all ranks in the same `update`.

        The signal is caught from the first time that this is read.
        """
        return self._session.should_stop()

    def scale(self, loss: Any, num_items: Any = None) -> Any:
        """Return what to call `backward` on, for a tensor or for a list or tuple of them.

        With `num_items`, the loss is a mean over that many items, and the step's gradient is the
        weighted mean over all micro-batches of all ranks. With 0 the micro-batch leaves no trace.
        """
        is_many = isinstance(loss, Iterable) and not isinstance(loss, Tensor)
        losses = list(loss) if is_many else [loss]
        if not losses or not all(isinstance(item, Tensor) for item in losses):
            raise ConfigError(
                f"scale got {loss!r:.80}. It takes a tensor, or a list of them. To leave a "
                "micro-batch out, pass its loss with num_items=0."
            )
        scaled = self._session.scale(losses, num_items)
        if not is_many:
            return scaled[0]
        return tuple(scaled) if isinstance(loss, tuple) else scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        """Make the gradients the true ones. In fp16 they are zeros if the step will be skipped."""
        self._session.unscale(optimizer)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Call `optimizer.step` with these arguments, unless the ranks agree to skip it."""
        if self._session.is_wrapper(optimizer):  # a front end's, which guards the step itself
            return optimizer.step(*args, **kwargs)
        closure = args[0] if args else kwargs.pop("closure", None)
        if closure is None:
            self._session.agree(optimizer)
        return self._session.step(optimizer, closure, partial(optimizer.step, *args[1:], **kwargs))

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Move the scale. Call it once a batch, after all optimizers have stepped."""
        value = None if new_scale is None else as_scale(new_scale)
        if not self._state.run_due_update():
            self._session.end_batch(is_from_scaler=True)
        if value is not None:
            self.set_scale(value)

    def get_scale(self) -> float:
        return self._state.get_scale()

    def set_scale(self, scale: float | Tensor) -> None:
        """Set the scale, clamped to its bounds. Every rank must give the same value."""
        self._state.set_scale(scale)

    def is_enabled(self) -> bool:
        """Whether losses are scaled. Bad steps are skipped either way."""
        return self._state.is_scaling

    def state_dict(self) -> dict[str, Any]:
        """Return plain numbers, which `GradScaler` can load too.

        With error feedback it also holds this rank's residuals, so each rank saves its own state.
        Under local steps, that of rank 0 also holds the outer optimizer's.
        """
        checkpointer = self._session.checkpointer
        state = checkpointer.scaler_state()
        outer = checkpointer.local_steps_state() if self._has_local_steps else None
        return state | {"local_steps": outer} if outer else state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the scale and the counters from our state or `GradScaler`'s. Settings stay."""
        checkpointer = self._session.checkpointer
        checkpointer.load_scaler_state(state_dict)
        if self._has_local_steps:
            checkpointer.load_local_steps_state(state_dict.get("local_steps", {}))


def scaler_of(state: RunState) -> LossScaler:
    """Return the scaler that a front end shows for its runs."""
    scaler = object.__new__(LossScaler)
    scaler._state = state
    return scaler
