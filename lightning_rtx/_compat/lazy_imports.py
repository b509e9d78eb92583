"""Let a module offer names whose own modules are imported only on first use."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def lazy_names(
    module: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Give a module's `__getattr__` and `__dir__`. `homes` has the module that defines each name.

    A name that is also that of its home stands for that module itself.
    """

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home = importlib.import_module(f"lightning_rtx.{homes[name]}")
        found = home if name == homes[name] else getattr(home, name)
        setattr(sys.modules[module], name, found)
        return found

    def names() -> list[str]:
        own = vars(sys.modules[module])
        return sorted({*own, *own.get("__all__", ())})

    return get, names
