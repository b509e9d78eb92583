"""What the front end has told the session of the loop that drives it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class LoopTraits:
    """The session sets these as it learns them, and its parts read them."""

    runs_every_backward: bool = False
    """Whether the framework runs the loop, so that the user runs no backward past the session."""
    can_stop: bool = False
    """Whether signals are caught, so that the ranks must agree on each step to stop at one."""
    counters: Callable[[], Mapping[str, Any]] = dict
    """Returns the front end's own counters, which must be the same on all ranks."""
