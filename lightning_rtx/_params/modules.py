"""Find the parts of a model that a setting names, and run a module's calls inside a context."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_rtx._compat.hooks import RunHook, after_calls, before_calls
from lightning_rtx._compat.modules import (
    forward_pre_hooks,
    outside_compiled_code,
    without_torch_function,
)
from lightning_rtx._config import near_names
from lightning_rtx._errors import ConfigError

T = TypeVar("T")
ContextFactory = Callable[[nn.Module], AbstractContextManager[Any]]
Slot = tuple[dict[str, Any], str]
"""A module's dictionary of parameters or of buffers, and a key in it."""
HALF_TYPES = (torch.float16, torch.bfloat16)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def submodules(model: nn.Module) -> dict[str, nn.Module]:
    """The model's submodules, each under every name that it has."""
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if name}


def matches(pattern: str, name: str, part: object) -> bool:
    is_of_class = isinstance(part, nn.Module) and type(part).__name__ == pattern
    return is_of_class or name == pattern or fnmatchcase(name, pattern)


def select(
    setting: str, patterns: Iterable[str], parts: Mapping[str, T], others: Iterable[nn.Module] = ()
) -> list[T]:
    """The parts that any pattern matches, each once.

    Every pattern must match some, here or in one of the run's `others`.
    """
    elsewhere = [part for m in others for part in (*submodules(m).items(), *m.named_parameters())]
    chosen: dict[int, T] = {}
    for pattern in patterns:
        found = {id(part): part for name, part in parts.items() if matches(pattern, name, part)}
        if not found and not any(matches(pattern, *part) for part in elsewhere):
            classes = {type(p).__name__ for p in parts.values() if isinstance(p, nn.Module)}
            known = [*parts, *sorted(classes)]
            near = near_names(pattern, known) or known[:5]
            raise ConfigError(
                f"{setting} has '{pattern}', which matches nothing in the model. Give a name, a "
                f"glob or a class name. The nearest are: {', '.join(near)}."
            )
        chosen |= found
    return list(chosen.values())


def _has_forward(module: nn.Module) -> bool:
    """The wrapper of `torch.compile` has it as an attribute."""
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules that lie in no other. A container that is never called gives its items."""
    called, pending = [], list(modules)
    while pending:
        module = pending.pop(0)
        if not _has_forward(module):
            pending += module.children()
        elif module not in called:
            called.append(module)
    inner = {part for module in called for part in module.modules() if part is not module}
    return [module for module in called if module not in inner]


def repeated_blocks(model: nn.Module, *, layers: bool = False) -> list[nn.Module]:
    """Find siblings of one class, in order. `layers` adds the single layers of a `Sequential`."""
    classes = Counter(map(type, model.children()))
    blocks = []
    for child in model.children():
        inner = repeated_blocks(child)
        is_layer = type(child).__module__.startswith("torch.") and not any(child.children())
        is_block = (
            classes[type(child)] > 1
            and _has_forward(child)
            and any(True for _ in child.parameters())
            and (not is_layer or (layers and isinstance(model, nn.Sequential)))
        )
        # An encoder and a decoder, or the stages of a ResNet, are alike too, but hold the blocks.
        is_item = isinstance(model, _CONTAINERS) and not isinstance(child, _CONTAINERS)
        if is_block and (is_item or not inner):
            blocks.append(child)
        else:
            blocks += repeated_blocks(child, layers=layers) if layers else inner
    return list(dict.fromkeys(blocks))


def own_parameters(
    model: nn.Module, blocks: Sequence[nn.Module], parameters: Iterable[Tensor]
) -> dict[nn.Module, list[Tensor]]:
    """Give each block those of the parameters that no module outside it holds, if it has any."""
    holders: dict[Tensor, set[nn.Module]] = {parameter: set() for parameter in parameters}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            holders.get(parameter, set()).add(module)
    found = {}
    for block in blocks:
        inside = set(block.modules())
        own: list[Tensor] = [p for p in block.parameters() if p in holders and holders[p] <= inside]
        if own:
            found[block] = own
        for taken in own:
            del holders[taken]
    return found


class Scope:
    """Enters a context before a module's call and leaves it afterwards, from two forward hooks.

    The module's class and keys therefore stay as they are.
    """

    def __init__(self, factory: ContextFactory) -> None:
        self.factory = factory
        self._open: list[ExitStack] = []

    @outside_compiled_code
    def enter(self, module: nn.Module, *_: Any) -> None:
        self._open.append(ExitStack())
        self._open[-1].enter_context(self.factory(module))

    @outside_compiled_code
    def leave(self, *_: Any) -> None:
        if self._open:  # it is empty if an earlier hook has raised
            self._open.pop().close()


def add_scope(module: nn.Module, factory: ContextFactory) -> ExitStack:
    """Run each call of the module, and its other hooks, inside `factory(module)`.

    Closing the result undoes that. A copy of the module has no such scope.
    """
    scope, undo = Scope(factory), ExitStack()
    undo.enter_context(before_calls(module, scope.enter, prepend=True))
    undo.enter_context(after_calls(module, scope.leave, always_call=True))
    return undo


def scopes_of(module: nn.Module) -> list[ContextFactory]:
    """The factories of the module's scopes, from the outermost in."""
    ours = (hook.function for hook in forward_pre_hooks(module) if isinstance(hook, RunHook))
    owners = (getattr(function, "__self__", None) for function in ours)
    return [owner.factory for owner in owners if isinstance(owner, Scope)]


@contextlib.contextmanager
def swapped_in(slots: Sequence[Slot], tensors: Iterable[Tensor]) -> Iterator[None]:
    """Put other tensors in the slots until the context ends."""
    before = [owner[name] for owner, name in slots]
    try:
        for (owner, name), tensor in zip(slots, tensors, strict=True):
            owner[name] = tensor
        yield
    finally:
        for (owner, name), tensor in zip(slots, before, strict=True):
            owner[name] = tensor


def retype(parameter: Tensor, values: Tensor) -> None:
    """Give a parameter values of any dtype. A live DDP would lose its hook on the parameter."""
    if values.dtype != parameter.dtype:
        parameter.grad = None
    parameter.data = values


@contextlib.contextmanager
def untracked() -> Iterator[None]:
    """Hide our own ops from autograd and from amp's lists."""
    with torch.no_grad(), without_torch_function():
        yield


def sample_of(tensor: Tensor) -> Tensor:
    """A copy of about a thousand of the tensor's values, from all over it."""
    return tensor.detach().flatten()[:: tensor.numel() // 1024 | 1].clone()
