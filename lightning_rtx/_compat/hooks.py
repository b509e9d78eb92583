"""Hooks on the user's modules that stay behind when a module is copied or pickled."""

import contextlib
import importlib.util
import operator
import pkgutil
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

NO_OP = contextlib.nullcontext().__exit__
"""A callable of the standard library that takes any positional arguments, and returns None."""


class RunHook:
    """Calls a function. A copy of the module is outside the run, and gets a no-op in its place.

    So a pickled module can be opened without this package.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (contextlib.nullcontext(), NO_OP.__name__)


class _Call:
    """Is pickled as a call, so that it loads as the call's result."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __call__(self) -> None:
        """Do nothing. pickle only takes a callable as the function of another call."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def before_calls(module: Any, function: Callable[..., Any], **options: Any) -> ExitStack:
    """Add a forward pre-hook that a copy of the module lacks. Closing the result removes it."""
    return _left_out_of_copies(
        module, module.register_forward_pre_hook(RunHook(function), **options)
    )


def after_calls(module: Any, function: Callable[..., Any], **options: Any) -> ExitStack:
    """As `before_calls`, for a forward hook."""
    return _left_out_of_copies(module, module.register_forward_hook(RunHook(function), **options))


def _left_out_of_copies(module: Any, handle: Any) -> ExitStack:
    """`torch.jit.script` refuses even a no-op among the forward hooks, and reads no other kind."""
    undo = ExitStack()
    undo.enter_context(handle)
    remover = _Remover(handle.hooks_dict_ref(), handle.id)
    undo.enter_context(module.register_load_state_dict_post_hook(remover))
    return undo


class _Remover(RunHook):
    """As it is copied or unpickled, it removes another hook from the new module."""

    def __init__(self, hooks: dict[int, Any], key: int) -> None:
        super().__init__(NO_OP)
        self._hooks, self._key = hooks, key

    def __reduce__(self) -> tuple[Any, ...]:
        removal = _Call(OrderedDict.pop, self._hooks, self._key, None)
        return operator.getitem, ([RunHook(NO_OP), removal], 0)


def reduce_if_installed(path: str, argument: Any, warning: str) -> tuple[Any, ...]:
    """A `__reduce__` value that loads as the result of our function at `path`, given `argument`.

    Where this package is not installed, it gives the warning and loads as None.
    """
    is_installed = _Call(bool, _Call(importlib.util.find_spec, "lightning_rtx"))

    def choose(without: Any, installed: Any) -> _Call:
        return _Call(operator.getitem, (without, installed), is_installed)

    return _Call(pkgutil.resolve_name, choose("warnings:warn", path)), (choose(warning, argument),)
