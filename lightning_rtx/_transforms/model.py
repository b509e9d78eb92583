"""The transforms of one run, applied to each of its models."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._config import RTXConfig, check
from lightning_rtx._params.modules import add_scope
from lightning_rtx._transforms import qat, recompute
from lightning_rtx._transforms.amp import Amp
from lightning_rtx._transforms.evaluation import cast_evaluations

_MOST_HALF_SUMMANDS = {torch.bfloat16: 32, torch.float16: 256}
"""A sum of more micro-batches' gradients than this, in the half type, may be off by a percent."""


class ModelTransforms:
    """Applies qat, recompute and amp to the models of one run, and removes its hooks at the end."""

    def __init__(self, config: RTXConfig, amp: Amp) -> None:
        check(config.recompute)
        check(config.qat)
        self.config, self.amp = config, amp
        self._ranges = qat.InputRanges()
        self._micro_batches = 0
        self._undo = ExitStack()

    def apply(self, model: nn.Module, others: Sequence[nn.Module]) -> dict[Tensor, Tensor]:
        """Transform a model once, before DDP. Gives the downcast parameters' former values.

        `others` are the run's other models, which a setting may name instead.
        """
        self.quantize(model)
        if self.config.qat.enable:
            self._ranges.add_model(model)
        if self.config.recompute.enable:
            self._undo.enter_context(recompute.apply(model, self.config.recompute, others))
        downcast = self.amp.apply(model, others, self._undo)
        if downcast:
            autocast = partial(_own_autocast, self.amp)
            self._undo.enter_context(cast_evaluations(model, downcast, autocast))
        return downcast

    def quantize(self, model: nn.Module) -> None:
        """Apply qat alone, for a model that is loaded or copied before `apply`."""
        if self.config.qat.enable:
            qat.apply(model, self.config.qat)

    def autocast(
        self, stock_context: AbstractContextManager[Any], device_type: str
    ) -> AbstractContextManager[Any]:
        """The context that a front end enters around a forward, in place of its own autocast."""
        return _with_casts(self.amp, stock_context, device_type)

    def cast_calls(self, model: nn.Module, device_type: str) -> None:
        """Apply amp's lists in each call, for a front end that has no context around a forward."""
        if self.amp.casts is not None:
            scope = add_scope(model, lambda _: self.autocast(nullcontext(), device_type))
            self._undo.enter_context(scope)

    def backward(self) -> AbstractContextManager[None]:
        """The context of a backward, in which recomputed blocks are cast as in their forward."""
        return self.amp.casts.acting() if self.amp.casts else nullcontext()

    def stepping(self) -> AbstractContextManager[None]:
        """The context of an optimizer's step, whose ops are never cast."""
        return self.amp.casts.paused() if self.amp.casts else nullcontext()

    def end_micro_batch(self, *, keep: bool) -> None:
        """`keep` says whether the micro-batch's forward counts towards the step."""
        self._ranges.end_micro_batch(keep=keep)
        self._micro_batches += keep
        level, dtype = self.amp.level, self.amp.dtype
        if dtype and level != "o1" and self._micro_batches == _MOST_HALF_SUMMANDS[dtype] + 1:
            warnings.warn(
                f"amp.level={level!r} adds up the gradients of over {_MOST_HALF_SUMMANDS[dtype]} "
                f"micro-batches in {dtype}, which rounds much of the later ones away. Accumulate "
                "fewer, or use 'o1', whose gradients are fp32.",
                stacklevel=1,
            )

    def end_step(self, comm: Communicator, *, keep: bool) -> None:
        """All ranks call this together. `keep` is false for a skipped step."""
        self._ranges.end_step(comm, keep=keep)
        self._micro_batches = 0

    def close(self) -> None:
        """Remove the hooks. The models stay quantised, and keep their low-precision weights."""
        self._undo.close()


def _own_autocast(amp: Amp, device_type: str) -> AbstractContextManager[Any]:
    return _with_casts(amp, torch.autocast(device_type, amp.dtype), device_type)


def _with_casts(
    amp: Amp, autocast: AbstractContextManager[Any], device_type: str
) -> AbstractContextManager[Any]:
    if amp.casts is None:
        return autocast
    return _nested(nullcontext() if amp.is_guarded else autocast, amp.casts.acting(device_type))


@contextlib.contextmanager
def _nested(
    outer: AbstractContextManager[Any], inner: AbstractContextManager[Any]
) -> Iterator[None]:
    with outer, inner:
        yield
