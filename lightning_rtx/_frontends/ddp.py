"""The front end for plain DDP. `Ring` and `LossScaler` are public faces over the parts of a run."""

import weakref
from collections.abc import Iterable, Mapping
from functools import partial
from types import TracebackType
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from typing_extensions import Self

from lightning_rtx._comm import (
    Communicator,
    ProcessGroup,
    Residuals,
    RingEngine,
    RingStats,
    StoreBarrier,
)
from lightning_rtx._config import CASTING_FIELDS, AmpConfig, RTXConfig, changed, flatten
from lightning_rtx._errors import ConfigError
from lightning_rtx._frontends.grad_scaler import GradScalerAttributes
from lightning_rtx._frontends.loop import Loop
from lightning_rtx._session import RunState, Session, World
from lightning_rtx._session.models import Models
from lightning_rtx._session.state import as_scale
from lightning_rtx._step.counts import MicroBatch, as_num_items
from lightning_rtx._transforms import Amp


class Ring:
    """A compressed ring all-reduce. Every rank makes the same calls, in the same order.

    Args:
        group: With none, all ranks make a new group together. A given group is left open.
        local_steps: The fields of the config's `local_steps` section, which they turn on. The
            optimizer must then be stepped by a `LossScaler` that was given this ring.
        **ring_fields: The fields of the config's `ring` section.
    """

    _models: Models | None = None
    """Under local steps, the ring keeps the attached models, and its scalers share them."""

    def __init__(
        self,
        group: ProcessGroup | None = None,
        *,
        local_steps: Mapping[str, Any] | None = None,
        **ring_fields: Any,
    ) -> None:
        if isinstance(local_steps, Mapping):
            local_steps = {"enable": True, **local_steps}
        whole = RTXConfig(ring=ring_fields, local_steps=local_steps)
        config = whole.ring
        if config.bucket_mb is not None:
            raise ConfigError(
                f"bucket_mb={config.bucket_mb:g} is not allowed here, since you make DDP and its "
                "buckets. Give DistributedDataParallel bucket_cap_mb."
            )
        models = None
        if whole.local_steps.enable:
            models = Models(whole, Amp(AmpConfig(), "32-true"), World(None), Residuals())
        self._start(RingEngine(group, config, is_monitored=True))
        if models is not None and self._engine.world_size > 1:
            self._models, models.ring = models, self._engine

    def _start(self, engine: RingEngine) -> None:
        self._engine = engine
        self._attached: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._scalers: weakref.WeakSet[Loop] = weakref.WeakSet()
        self._loop: weakref.ref[Loop] | None = None

    @property
    def stats(self) -> RingStats:
        """This rank's totals so far: `bytes_sent`, `bytes_uncompressed` and `wait_seconds`."""
        return self._engine.stats

    def all_reduce(self, tensor_or_list: Tensor | Iterable[Tensor]) -> None:
        """Replace each tensor, in place, by its mean over the ranks. All get the same bits."""
        if isinstance(tensor_or_list, Tensor):
            tensor_or_list = [tensor_or_list]
        if isinstance(tensor_or_list, Mapping) or not isinstance(tensor_or_list, Iterable):
            raise ConfigError(
                f"all_reduce got a {type(tensor_or_list).__name__}. It takes a tensor or a list."
            )
        self._engine.all_reduce(tensors := list(tensor_or_list))
        if self._loop and (loop := self._loop()):
            loop.session.passes.note_all_reduce(tensors)

    def attach(self, ddp_model: DistributedDataParallel) -> None:
        """Send the model's gradients through this ring. Call it before the first backward."""
        if self._models is not None and isinstance(ddp_model, DistributedDataParallel):
            self._attach_locally(self._models, ddp_model)
            return
        self._engine.attach(ddp_model)
        self._attached.add(ddp_model)
        for loop in self._scalers:
            _watch(loop.session.models, ddp_model)

    def _attach_locally(self, models: Models, model: DistributedDataParallel) -> None:
        engine, scalers = self._engine, self._scalers

        def check_scaler() -> None:
            if not scalers:
                raise ConfigError(
                    "local_steps needs to know when the optimizer steps. Step through "
                    "LossScaler(ring=ring), with enable=False outside fp16."
                )

        engine.require_same(flatten(models.config.local_steps), model.device)
        models.begin_local_steps(StoreBarrier(engine.monitor), model.device)
        reducer = engine.attach(model, within=models.worker_ring)
        assert reducer is not None
        reducer.on_first_use = check_scaler
        _watch(models, model)

    def synchronize_workers(self) -> None:
        """Under local steps, complete an exchange, so that all ranks hold one model.

        All ranks call this together. Without local steps it does nothing.
        """
        loop = self._loop and self._loop()
        if (models := loop.session.models if loop else self._models) is not None:
            models.synchronize(is_joint=True)

    def close(self) -> None:
        """Free the thread, the buffers and a group that the ring made. `stats` stays readable."""
        try:
            if self._models is not None:
                self._models.sync.end_run()
        finally:
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self._engine.explain(error)
            if error is None:
                self.close()
        finally:
            self._engine.close(error)


def _watch(models: Models, model: DistributedDataParallel) -> None:
    models.convert(model.module)
    models.watch(model)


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
        if ring and group and ring._engine.comm.members != Communicator.of(group).members:
            raise ConfigError("ring and group join different ranks. Give one of them.")
        amp, state = AmpConfig(**{"enable": True, **amp_fields}), RunState()
        if casting := [name for name in changed(amp) if name in CASTING_FIELDS]:
            raise ConfigError(
                f"amp.{casting[0]} is not allowed in a LossScaler, which casts nothing. Give it to "
                "RTXPrecision, RTXStrategy or RTXAccelerator."
            )
        state.follow(amp, is_enabled=amp.enable)
        engine, models = (ring._engine, ring._models) if ring else (None, None)
        self._loop = Loop(Session.bare(state, size=None, ring=engine, models=models))
        self._session.models.group, self._has_local_steps = group, models is not None
        if ring is not None:
            ring._loop, ring._engine.residuals = weakref.ref(self._loop), state.residuals
            ring._scalers.add(self._loop)
            for model in ring._attached:
                _watch(self._session.models, model)

    @property
    def skipped_steps(self) -> int:
        """How many optimizer steps have been skipped so far."""
        return self._session.state.skips.total

    @property
    def last_step_skipped(self) -> bool:
        """Whether the latest optimizer step was skipped. The same on all ranks."""
        return self._session.state.skips.last

    @property
    def should_stop(self) -> bool:
        """Whether any rank has got SIGTERM. It turns true on all ranks in the same `update`.

        The signal is caught from the first time that this is read.
        """
        return self._loop.should_stop

    def scale(self, loss: Any, num_items: Any = None) -> Any:
        """What to call `backward` on, for a tensor or for a list or tuple of them.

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
        micro_batch = MicroBatch(num_items=as_num_items(num_items))
        if not micro_batch.counts.weight:
            empty = self._session.passes.empty_loss(losses)
            losses = [empty.expand(item.shape) for item in losses]
        scaled = self._session.passes.scale(losses, micro_batch, self._loop)
        return scaled[0] if not is_many else tuple(scaled) if isinstance(loss, tuple) else scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        """Make the gradients the true ones. In fp16 they are zeros if the step will be skipped."""
        self._loop.unscale(optimizer)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Call `optimizer.step` with these arguments, unless the ranks agree to skip it."""
        if self._session.grads.is_wrapper(optimizer):  # a front end's, which guards the step itself
            return optimizer.step(*args, **kwargs)
        closure = args[0] if args else kwargs.pop("closure", None)
        if closure is None:
            self._loop.agree(optimizer)
        return self._session.step(optimizer, closure, partial(optimizer.step, *args[1:], **kwargs))

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Move the scale. Call it once a batch, after all optimizers have stepped."""
        value = None if new_scale is None else as_scale(new_scale)
        if move := self._session.state.due_update:
            move()
        else:
            self._session.end_batch(is_from_scaler=True)
        if value is not None:
            self.set_scale(value)

    def get_scale(self) -> float:
        self._session.state.follow_scale_tensor()
        return self._session.state.scale.value

    def set_scale(self, scale: float | Tensor) -> None:
        """Set the scale, clamped to its bounds. Every rank must give the same value."""
        state = self._session.state
        state.follow_scale_tensor()
        state.scale = state.scale.moved_to(as_scale(scale))

    def is_enabled(self) -> bool:
        """Whether losses are scaled. Bad steps are skipped either way."""
        return self._session.state.scale.is_active

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, which `GradScaler` can load too.

        With error feedback it also holds this rank's residuals, so each rank saves its own state.
        Under local steps, that of rank 0 also holds the outer optimizer's.
        """
        session = self._session
        state = session.state.scaler_state(session.world.comm(), gathers=False)
        outer = session.models.sync.state_dict() if self._has_local_steps else None
        return state | {"local_steps": outer} if outer else state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the scale and the counters from our state or `GradScaler`'s. Settings stay."""
        self._session.state.load_scaler_state(state_dict, self._session.world.comm())
        if self._has_local_steps:
            self._session.models.sync.load_state_dict(state_dict.get("local_steps", {}))


class Faces:
    """The `Ring` and the `LossScaler` that another front end shows for the run of its `Loop`."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.scaler = object.__new__(LossScaler)
        self.scaler._loop = loop
        self._ring: Ring | None = None

    @property
    def ring(self) -> Ring | None:
        """The latest that a run has opened."""
        session = self._loop.session
        engine = session.models.ring if session.config.ring.enable else None
        if engine is not None and (self._ring is None or self._ring._engine is not engine):
            self._ring = object.__new__(Ring)
            self._ring._start(engine)
            self._ring._loop = weakref.ref(self._loop)
        return self._ring

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ring": None}
