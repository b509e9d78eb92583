"""Every private name of torch, Lightning, Accelerate and transformers that the package uses.

Each is a `Private`, or stands in a small function that `uses` declares. So a framework which has
dropped one gives an error with its name and version, and never a silently different run.
"""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from packaging.version import Version

from lightning_rtx._errors import ConfigError, RTXError

F = TypeVar("F", bound=Callable[..., Any])

USED: set[tuple[str, str]] = set()
"""Each declared name, with the dotted path of the module or class that has it."""


def has_version(package: str, version: str) -> bool:
    """Whether an installed framework is of this release, or a pre-release of it, or a later one."""
    found = importlib.import_module(package).__version__
    return Version(Version(found).base_version) >= Version(version)


def require_version(package: str, version: str, feature: str) -> None:
    if not has_version(package, version):
        raise ConfigError(
            f"{feature} needs {package} {version} or later, and this is {package} "
            f"{sys.modules[package].__version__}."
        )


def _is_due(owner: str, since: str | None) -> bool:
    return since is None or has_version(owner.partition(".")[0], since)


def uses(owner: str, *names: str, since: str | None = None) -> Callable[[F], F]:
    """Declare that a function needs these attributes of the module or class at the path `owner`.

    Where all exist, the function is left as it is. Otherwise a call of it raises. `since` is
    the version that brought them, if the package also supports older ones.
    """
    USED.update((owner, name) for name in names if _is_due(owner, since))
    missing = [name for name in names if not exists(owner, name)]

    def declare(function: F) -> F:
        @functools.wraps(function)
        def fail(*_: Any, **__: Any) -> NoReturn:
            raise _missing(owner, missing[0])

        return cast(F, fail) if missing else function

    return declare


class Private:
    """A private attribute or method of the classes at the paths `owners`. A call reads it.

    In a framework that is older than `since`, it need not exist.
    """

    def __init__(self, name: str, *owners: str, since: str | None = None) -> None:
        self.name, self._owners = name, [owner for owner in owners if _is_due(owner, since)]
        USED.update((owner, name) for owner in self._owners)

    @functools.cached_property
    def _lacking(self) -> str | None:
        return next((owner for owner in self._owners if not exists(owner, self.name)), None)

    def require(self) -> None:
        if self._lacking:
            raise _missing(self._lacking, self.name)

    def __call__(self, holder: object, *default: object) -> Any:
        self.require()
        return getattr(holder, self.name, *default)

    def set(self, holder: object, value: object) -> None:
        self.require()
        setattr(holder, self.name, value)

    def remove(self, holder: object) -> Any:
        """Take it out of an instance's own attributes, if it is there, and return it."""
        self.require()
        return vars(holder).pop(self.name, None)

    def override(self, method: F) -> F:
        """Decorate a method of a subclass, which then overrides this one under whatever name."""
        return cast(F, _Override(self, method))


class _Override:
    """Puts a method in its class under the private name. Without that name, no instance is made."""

    def __init__(self, private: Private, method: Callable[..., Any]) -> None:
        self._private, self._method = private, method

    def __set_name__(self, owner: type, name: str) -> None:
        delattr(owner, name)
        try:
            self._private.require()
        except RTXError:
            owner.__new__ = lambda *_, **__: self._private.require()  # type: ignore[assignment]
        setattr(owner, self._private.name, self._method)


class Overrides:
    """Replaces attributes of a framework's objects for a while, where it has no hook."""

    def __init__(self) -> None:
        self._made: list[tuple[object, str, list[object]]] = []

    def put(self, holder: object, name: Private | str, method: Callable[..., Any]) -> None:
        """`method` gets the original as its first argument."""
        if isinstance(name, Private):
            name.require()
            name = name.name
            if not hasattr(holder, name):  # in a version from before it came
                return
        self.set(holder, name, functools.partial(method, getattr(holder, name)))

    def set(self, holder: object, name: str, value: object) -> None:
        own = vars(holder)
        self._made.append((holder, name, [own[name]] if name in own else []))
        own[name] = value

    def close(self) -> None:
        while self._made:
            holder, name, earlier = self._made.pop()
            vars(holder).pop(name, None)
            vars(holder).update((name, value) for value in earlier)


def _missing(owner: str, name: str) -> RTXError:
    framework = owner.partition(".")[0]
    return RTXError(
        f"lightning-rtx needs {owner}.{name}, which {framework} "
        f"{sys.modules[framework].__version__} does not have. Upgrade lightning-rtx, or install a "
        f"version of {framework} that it supports."
    )


def exists(owner: str, name: str) -> bool:
    """Whether the module or class has the attribute, or its methods or the function set it."""
    try:
        found = pkgutil.resolve_name(owner)
    except (ImportError, AttributeError):
        return False
    if hasattr(found, name):
        return True
    members = [found, *(m for base in getattr(found, "__mro__", ()) for m in vars(base).values())]
    codes = (getattr(getattr(each, "__wrapped__", each), "__code__", None) for each in members)
    return any(name in code.co_names for code in codes if code)
