"""Hooks on the user's modules that stay behind when a module is copied or pickled."""

import contextlib
from collections.abc import Callable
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
