"""Every private name of torch, Lightning, Accelerate and transformers that the package uses.

Each stands in a small function that `uses` declares, so that a framework which has dropped one
gives an error with its name and version, and never a silently different run.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from lightning_rtx._errors import RTXError

F = TypeVar("F", bound=Callable[..., Any])

USED: set[tuple[str, str]] = set()
"""Each declared name, with the dotted path of the module or class that has it."""


def uses(owner: str, *names: str) -> Callable[[F], F]:
    """Declare that a function needs these attributes of the module or class at the path `owner`.

    Where all exist, the function is left as it is. Otherwise a call of it raises.
    """
    USED.update((owner, name) for name in names)
    missing = [name for name in names if not exists(owner, name)]

    def declare(function: F) -> F:
        @functools.wraps(function)
        def fail(*_: Any, **__: Any) -> NoReturn:
            framework = owner.partition(".")[0]
            raise RTXError(
                f"lightning-rtx needs {owner}.{missing[0]}, which {framework} "
                f"{sys.modules[framework].__version__} does not have. Upgrade lightning-rtx, or "
                f"install a version of {framework} that it supports."
            )

        return cast(F, fail) if missing else function

    return declare


def exists(owner: str, name: str) -> bool:
    """Whether the module or class has the attribute, or the class's methods set it on instances."""
    try:
        found = pkgutil.resolve_name(owner)
    except (ImportError, AttributeError):
        return False
    if hasattr(found, name):
        return True
    members = (member for base in getattr(found, "__mro__", ()) for member in vars(base).values())
    codes = (getattr(getattr(each, "__wrapped__", each), "__code__", None) for each in members)
    return any(name in code.co_names for code in codes if code)
