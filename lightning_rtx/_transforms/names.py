"""Find the parts of a model that a setting names, and its repeated blocks."""

from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from lightning_rtx._config import near_names
from lightning_rtx._errors import ConfigError

T = TypeVar("T")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def submodules(model: nn.Module) -> dict[str, nn.Module]:
    """Under every name that they have, without the model itself."""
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


def outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those that lie in no other. A list of modules, which is never called, gives its items."""
    called, pending = [], list(modules)
    while pending:
        module = pending.pop(0)
        if type(module).forward is nn.Module.forward:
            pending += module.children()
        elif module not in called:
            called.append(module)
    inner = {part for module in called for part in module.modules() if part is not module}
    return [module for module in called if module not in inner]


def repeated_blocks(model: nn.Module, *, layers: bool = False) -> list[nn.Module]:
    """Siblings of one class, in their order. With `layers`, a `Sequential`'s single layers too."""
    classes = Counter(map(type, model.children()))
    blocks = []
    for child in model.children():
        inner = repeated_blocks(child)
        is_layer = type(child).__module__.startswith("torch.") and not any(child.children())
        is_block = (
            classes[type(child)] > 1
            and type(child).forward is not nn.Module.forward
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
