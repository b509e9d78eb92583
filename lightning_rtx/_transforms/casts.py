"""Overrule autocast, op by op: the lists, the black names and the guards."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_rtx._config import AmpConfig, refuse_both_lists
from lightning_rtx._transforms import ops, scopes

HALVES = (torch.float16, torch.bfloat16)
# Python functions whose inner ops a mode would not see. Backward's are those of a recompute.
_COMPOSITES = (functional.multi_head_attention_forward, Tensor.backward, torch.autograd.backward)
_KEEP_STATISTICS = ("batch_norm", "instance_norm")  # a cast copy of those would take the update
_guarded: list["Casts"] = []
"""Global and not of a thread, since autograd recomputes on threads of its own."""
_open_guards: list[None] = []


@contextlib.contextmanager
def amp_guard() -> Iterator[None]:
    """With `amp.use_fp16_guard` or `use_bf16_guard`, only code in this block runs in half.

    Without those, and outside a run, it does nothing. It also works as a decorator.
    """
    _open_guards.append(None)
    try:
        with _guarded[-1].autocast(enabled=True) if _guarded else contextlib.nullcontext():
            yield
    finally:
        _open_guards.pop()


class Casts(TorchFunctionMode):
    def __init__(self, amp: AmpConfig, dtype: torch.dtype, *, is_guarded: bool) -> None:
        self._white = ops.ops_in("amp.custom_white_list", amp.custom_white_list)
        self._black = ops.ops_in("amp.custom_black_list", amp.custom_black_list)
        if both := sorted(self._white & self._black):
            raise refuse_both_lists(both[0])
        self._dtype, self._is_guarded = dtype, is_guarded
        self._black_slots: list[scopes.Slot] = []
        self._device_type = "cpu"
        self._is_on = self._is_paused = False
        self._black_modules_open = 0

    def autocast(self, *, enabled: bool) -> AbstractContextManager[Any]:
        return torch.autocast(self._device_type, self._dtype, enabled)

    def keep_wide(self, modules: list[nn.Module], slots: list[scopes.Slot]) -> ExitStack:
        """These modules, and any op on these parameters, run in fp32. Gives what undoes that."""
        self._black_slots += slots
        undo = ExitStack()
        for module in modules:
            undo.enter_context(scopes.around(module, self._black_module))
        return undo

    @contextlib.contextmanager
    def _black_module(self, _: nn.Module) -> Iterator[None]:
        self._black_modules_open += 1
        try:
            with self.autocast(enabled=False):
                yield
        finally:
            self._black_modules_open -= 1

    @contextlib.contextmanager
    def acting(self, device_type: str | None = None) -> Iterator[None]:
        """Around a forward, and around its backward for what that recomputes."""
        if self._is_on:
            yield
            return
        self._is_on, self._device_type = True, device_type or self._device_type
        _guarded.extend([self] * self._is_guarded)
        try:
            # A loop of the user's may put the guard around the call of the model.
            is_inside = self._is_guarded and device_type and _open_guards
            with self, self.autocast(enabled=True) if is_inside else contextlib.nullcontext():
                yield
        finally:
            self._is_on = False
            if self._is_guarded:
                _guarded.remove(self)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For an optimizer's step, which manual optimisation runs inside a forward."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = ops.op_of(getattr(func, "__name__", "_"))
        dtype = self._dtype_for(op, args, kwargs) if op else None
        if dtype is None and func in _COMPOSITES:
            with self:
                return _without_dispatch(func)(*args, **kwargs)
        if dtype is None:
            return func(*args, **kwargs)
        if op in _KEEP_STATISTICS:
            args = _cast(args[:1], dtype) + args[1:]
        else:
            args, kwargs = _cast(args, dtype), {k: _cast(v, dtype) for k, v in kwargs.items()}
        with self.autocast(enabled=False):
            return func(*args, **kwargs)

    def _dtype_for(self, op: str, args: Any, kwargs: dict[str, Any]) -> torch.dtype | None:
        """None leaves the op to autocast."""
        if self._is_paused or kwargs.get("inplace") or kwargs.get("out") is not None:
            return None
        if scopes.is_in_backward() and not torch.is_grad_enabled():
            return None
        if not torch.is_autocast_enabled(self._device_type):
            return torch.float32 if self._is_guarded or self._black_modules_open else None
        if self._black_slots:
            given = {*map(id, args), *map(id, kwargs.values())}
            if any(id(owner[name]) in given for owner, name in self._black_slots):
                return torch.float32
        return torch.float32 if op in self._black else self._dtype if op in self._white else None


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_cast(item, dtype) for item in value)
    is_castable = isinstance(value, Tensor) and value.dtype in (torch.float32, *HALVES)
    return value.to(dtype) if is_castable else value


@functools.cache
def _without_dispatch(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy that runs its own body under a mode. `redispatch_function` needs a newer torch."""
    checks = ("has_torch_function", "has_torch_function_unary")
    namespace = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    return types.FunctionType(function.__code__, namespace, argdefs=function.__defaults__)
