"""Stand in for a method of one of a Trainer's private objects, where Lightning has no hook."""

from collections.abc import Callable
from functools import partial
from typing import Any


class Overrides:
    """They live on the instances, and for one fit."""

    def __init__(self) -> None:
        self._made: list[tuple[object, str]] = []

    def put(self, owner: object, name: str, method: Callable[..., Any]) -> None:
        """`method` gets the original as its first argument."""
        vars(owner).pop(name, None)
        vars(owner)[name] = partial(method, getattr(owner, name))
        self._made.append((owner, name))

    def clear(self) -> None:
        while self._made:
            owner, name = self._made.pop()
            vars(owner).pop(name, None)
