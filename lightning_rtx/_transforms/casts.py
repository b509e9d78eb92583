"""Overrule autocast, op by op: the lists, the black names and the guards."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_rtx._compat.autograd import is_in_backward
from lightning_rtx._compat.modules import aten_schemas
from lightning_rtx._config import AmpConfig, check_op_lists, near_names
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.modules import HALF_TYPES, Slot, add_scope

# Python functions whose inner ops a mode would not see. Backward's are those of a recompute.
_COMPOSITES = (functional.multi_head_attention_forward, Tensor.backward, torch.autograd.backward)
_KEEP_STATISTICS = ("batch_norm", "instance_norm")  # a cast copy of those would take the update
_SPELLINGS = {  # under which torch reports one op
    **{"__rmatmul__": "matmul", "__matmul__": "matmul", "__rsub__": "sub", "subtract": "sub"},
    **{"__rdiv__": "div", "__rtruediv__": "div", "true_divide": "div", "divide": "div"},
    **{"__pow__": "pow", "__rpow__": "pow", "multiply": "mul", "concat": "cat"},
}
_OTHER_NAMES = {  # PaddlePaddle's, and the one that a profiler shows for a linear layer
    "matmul_v2": ("matmul", "linear"),
    "addmm": ("addmm", "linear"),
    "depthwise_conv2d": ("conv2d",),
    "conv2d_transpose": ("conv_transpose2d",),
    "lookup_table": ("embedding",),
    "lookup_table_v2": ("embedding",),
    "softmax_with_cross_entropy": ("cross_entropy",),
    "c_softmax_with_cross_entropy": ("cross_entropy",),
    "sigmoid_cross_entropy_with_logits": ("binary_cross_entropy_with_logits",),
}
_guarded: list["Casts"] = []
"""The casts that `amp_guard` acts on. Not thread-local: autograd recomputes on other threads."""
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
    """Sees each op of a forward, and casts its inputs where the settings differ from autocast."""

    def __init__(self, amp: AmpConfig, dtype: torch.dtype, *, is_guarded: bool) -> None:
        self._white = _ops_in("amp.custom_white_list", amp.custom_white_list)
        self._black = _ops_in("amp.custom_black_list", amp.custom_black_list)
        check_op_lists(self._white, self._black)
        self._dtype, self._is_guarded = dtype, is_guarded
        self._black_slots: list[Slot] = []
        self._device_type = "cpu"
        self._is_on = self._is_paused = False
        self._black_modules_open = 0

    def autocast(self, *, enabled: bool) -> AbstractContextManager[Any]:
        return torch.autocast(self._device_type, self._dtype, enabled)

    def keep_fp32(self, modules: list[nn.Module], slots: list[Slot]) -> ExitStack:
        """Run these modules, and ops on these parameters, in fp32 until the result is closed."""
        self._black_slots += slots
        undo = ExitStack()
        for module in modules:
            undo.enter_context(add_scope(module, self._black_module))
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
        """Cast the ops of a forward or, without a `device_type`, those that backward recomputes."""
        if self._is_on:
            yield
            return
        self._is_on, self._device_type = True, device_type or self._device_type
        if self._is_guarded:
            _guarded.append(self)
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
        """Cast nothing in an optimizer's step, which manual optimisation runs inside a forward."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = _op_of(getattr(func, "__name__", "_"))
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
        """The dtype that the op must run in, or None to leave it to autocast."""
        if self._is_paused or kwargs.get("inplace") or kwargs.get("out") is not None:
            return None
        if is_in_backward() and not torch.is_grad_enabled():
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
    is_castable = isinstance(value, Tensor) and value.dtype in (torch.float32, *HALF_TYPES)
    return value.to(dtype) if is_castable else value


@functools.cache
def _without_dispatch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Copy a function so that a mode sees its inner ops, as torch's newer redispatch does."""
    checks = ("has_torch_function", "has_torch_function_unary")
    namespace = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    copy = types.FunctionType(
        function.__code__, namespace, argdefs=function.__defaults__, closure=function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.cache
def _op_of(name: str) -> str | None:
    """The op that a function of this name computes, or None if it makes no new tensor."""
    name = _SPELLINGS.get(name, name)
    if name.startswith("_") or name.endswith("_") or name in ("type_as", "item"):
        return None
    if callable(vars(functional).get(name)) and name.islower():
        return name
    results = [
        result
        for schema in aten_schemas(name)
        if not any(argument.is_out for argument in schema.arguments)
        for result in schema.returns
        if "Tensor" in str(result.type)
    ]
    return name if results and not any(result.alias_info for result in results) else None


def _ops_in(setting: str, names: Iterable[str]) -> frozenset[str]:
    """The ops that a white or black list names."""
    found = set()
    for given in names:
        name = given.strip().lower().replace("::", ".").rpartition(".")[2]
        name = name.removeprefix("elementwise_").removeprefix("reduce_")
        for each in _OTHER_NAMES.get(name, (name,)):
            if (op := _op_of(each)) is None:
                known = [
                    k for k in near_names(name, {*vars(functional), *vars(torch)}) if _op_of(k)
                ]
                raise ConfigError(
                    f"{setting} has '{given}', which is no op of torch that computes a new tensor. "
                    f"Give a function's name, such as {', '.join(known) or 'linear or softmax'}."
                )
            found.add(op)
    return frozenset(found)
