"""Run every call of a module inside a context, and leave its class and its keys as they are."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn

Maker = Callable[[nn.Module], AbstractContextManager[Any]]
Slot = tuple[dict[str, Any], str]
"""A module's dictionary of parameters or of buffers, and a key in it."""


class Scope:
    """A copy of the module is outside the run, and keeps only a `lasting` scope."""

    def __init__(self, make: Maker | None, lasting: bool = False) -> None:
        self.make, self._lasting = make, lasting
        self._open: list[ExitStack] = []

    @torch._disable_dynamo
    def enter(self, module: nn.Module, *_: Any) -> None:
        self._open.append(ExitStack())
        if self.make:
            self._open[-1].enter_context(self.make(module))

    @torch._disable_dynamo
    def leave(self, *_: Any) -> None:
        if self._open:  # not so if an earlier hook has raised
            self._open.pop().close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.make if self._lasting else None, self._lasting)


def around(module: nn.Module, make: Maker, *, lasting: bool = False) -> ExitStack:
    """Gives what undoes it. A lasting scope is the innermost so far, any other the outermost."""
    scope, undo = Scope(make, lasting), ExitStack()
    undo.enter_context(module.register_forward_pre_hook(scope.enter, prepend=not lasting))
    undo.enter_context(module.register_forward_hook(scope.leave, prepend=lasting, always_call=True))
    return undo


def makers_of(module: nn.Module) -> list[Maker]:
    """From the outermost in."""
    owners = (getattr(hook, "__self__", None) for hook in module._forward_pre_hooks.values())
    return [owner.make for owner in owners if isinstance(owner, Scope) and owner.make]


@contextlib.contextmanager
def holding(slots: Sequence[Slot], tensors: Iterable[Tensor]) -> Iterator[None]:
    """Put other tensors in the slots for a while."""
    before = [owner[name] for owner, name in slots]
    try:
        for (owner, name), tensor in zip(slots, tensors, strict=True):
            owner[name] = tensor
        yield
    finally:
        for (owner, name), tensor in zip(slots, before, strict=True):
            owner[name] = tensor


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
