"""The public face of the transaction."""

import weakref
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.ring import Ring, comm_of, follow_models, link_residuals
from lightning_rtx._config import CASTING_FIELDS, AmpConfig, changed
from lightning_rtx._errors import ConfigError
from lightning_rtx._step import residual_state, state, stepping
from lightning_rtx._step.backward import Backward, counts_of
from lightning_rtx._step.transaction import Transaction


class LossScaler:
    """Stands in for `torch.amp.GradScaler`. A step happens on every rank or on none.

    Every rank makes the same calls. They agree whenever a process group exists.

    Args:
        ring: Agree over this ring's ranks. The scaler then also knows the attached models: a skip
            restores their normalisation statistics, messages name their parameters, and
            error feedback works.
        group: Agree over this group, and not the default one.
        **amp_fields: The fields of the config's `amp` section. With `dtype="bfloat16"` or
            `enable=False` the scale is fixed at 1, and bad steps are still skipped.
    """

    def __init__(
        self, *, ring: Ring | None = None, group: dist.ProcessGroup | None = None, **amp_fields: Any
    ) -> None:
        if not isinstance(ring, Ring | None) or not isinstance(group, dist.ProcessGroup | None):
            raise ConfigError(
                f"ring={ring!r}, group={group!r} is not allowed: give a Ring, or a process group "
                "that this rank is a member of."
            )
        if ring and group and comm_of(ring).members != dist.get_process_group_ranks(group):
            raise ConfigError("ring and group join different ranks. Give one of them.")
        amp = AmpConfig(**{"enable": True, **amp_fields})
        if casting := [name for name in changed(amp) if name in CASTING_FIELDS]:
            raise ConfigError(
                f"amp.{casting[0]} is not allowed in a LossScaler, which casts nothing. Give it to "
                "RTXPrecision, RTXStrategy or RTXAccelerator."
            )
        self._transaction = Transaction(amp, partial(find_comm, ring, group))
        self._backward = Backward(self._transaction)
        if ring is not None:
            link_residuals(ring, self._transaction.residuals)
            follow_models(ring, partial(_watch, weakref.ref(self._transaction)))

    @property
    def skipped_steps(self) -> int:
        """How many optimizer steps have been skipped so far."""
        return self._transaction.skips.total

    @property
    def last_step_skipped(self) -> bool:
        """Whether the latest optimizer step was skipped. The same on all ranks."""
        return self._transaction.skips.last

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
        scaled = self._backward.scaled(losses, counts_of(num_items))
        return scaled[0] if not is_many else tuple(scaled) if isinstance(loss, tuple) else scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        """Agree, and make the gradients the true ones: zeros if the step will be skipped."""
        self._transaction.unscale(optimizer)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Call `optimizer.step` with these arguments, unless the ranks agree to skip it."""
        closure = args[0] if args else kwargs.pop("closure", None)
        run = partial(optimizer.step, *args[1:], **kwargs)
        return stepping.step(self._transaction, optimizer, closure, run=run)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Move the scale. Once a batch, after all optimizers have stepped."""
        value = None if new_scale is None else state.as_scale(new_scale)
        self._transaction.update()
        if value is not None:
            self.set_scale(value)

    def get_scale(self) -> float:
        return self._transaction.scale.value

    def set_scale(self, scale: float | Tensor) -> None:
        """Set the scale, clamped to its bounds. Every rank must give the same value."""
        transaction = self._transaction
        moved = transaction.scale.moved_to(state.as_scale(scale))
        transaction.change_units(moved, transaction.stated_weight)

    def is_enabled(self) -> bool:
        """Whether losses are scaled. Bad steps are skipped either way."""
        return self._transaction.scale.is_active

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, which `GradScaler` can load too. With error feedback, also this rank's
        residuals: each rank then saves and loads its own state."""
        return self._numbers() | residual_state.own(self._transaction)

    def _numbers(self) -> dict[str, Any]:
        transaction = self._transaction
        return state.dump(transaction.scale, transaction.stated_weight, transaction.skips)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the scale and the counters from our state or `GradScaler`'s. Settings stay."""
        transaction = self._transaction
        scale, normaliser, transaction.skips = state.load(state_dict, transaction.scale)
        transaction.change_units(scale, normaliser)
        residual_state.load(transaction, state_dict)


def find_comm(ring: Ring | None, group: dist.ProcessGroup | None = None) -> Communicator | None:
    if ring is not None:
        comm = comm_of(ring)
    elif dist.is_available() and (group := group or dist.group.WORLD) is not None:
        comm = Communicator(
            group, timeout=0
        )  # only collectives, which wait as long as the group does
    else:
        return None
    return comm if comm.size > 1 else None


def alone() -> None:
    """In place of `find_comm`, for a run on one device inside a process that has a group."""


def guard_forward(transaction: Transaction, wrapper: nn.Module, model: nn.Module) -> None:
    """Watch `model`, whose forward passes all start in `wrapper`."""
    transaction.watch(model)
    wrapper.register_forward_pre_hook(_Remember(weakref.ref(transaction)))


def _watch(transaction: "weakref.ref[Transaction]", ddp: nn.Module) -> None:
    if (alive := transaction()) is not None:
        guard_forward(alive, ddp, ddp.get_submodule("module"))


class _Remember:
    def __init__(self, transaction: "weakref.ref[Transaction] | None") -> None:
        self._transaction = transaction

    def __call__(self, wrapper: nn.Module, _: object) -> None:
        transaction = self._transaction() if self._transaction else None
        if transaction is not None and wrapper.training and torch.is_grad_enabled():
            transaction.statistics.remember()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (None,)  # a copy of the model is not the one that trains
