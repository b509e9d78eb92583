"""How long a rank waits for a peer: by `ring.timeout`, or by the framework's own setting."""

import contextlib
import weakref
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from lightning_rtx._compat import distributed as c10d
from lightning_rtx._config import RingConfig, changed

# Starting the other ranks, or compiling their kernels, may outlast a timeout meant for training.
START_SECONDS = 300.0

_timed_by_config: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()
"""Default groups whose timeout came from `ring.timeout`, and so is not the framework's."""


def duration(seconds: float) -> timedelta:
    return timedelta(seconds=max(seconds, 0.001))  # torch reads 0 ms as no limit


def timeout_for(config: RingConfig, group: dist.ProcessGroup | None = None) -> float:
    """Seconds to wait for a peer: `ring.timeout` if it is set, and otherwise the framework's."""
    if "timeout" in changed(config):
        return config.timeout
    return _framework_timeout(group) or config.timeout


def _framework_timeout(group: dist.ProcessGroup | None) -> float | None:
    """The timeout that the user gave this group, or else the default group, if there is one."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    for each in (group, dist.group.WORLD):
        if isinstance(each, dist.ProcessGroup) and each not in _timed_by_config:
            timeout = c10d.group_timeout(each)
            if timeout != c10d.default_timeout(each):
                return timeout.total_seconds()
    return None


def timeout_setting(timeout: float, group: dist.ProcessGroup | None) -> str:
    """The name of the setting from which a timeout comes, for messages."""
    is_frameworks = timeout == _framework_timeout(group)
    return "the process group's timeout" if is_frameworks else "ring.timeout"


@contextlib.contextmanager
def starting_group(config: RingConfig) -> Iterator[timedelta]:
    """Give the timeout with which the block is to start the default group.

    It is long enough for start-up. Afterwards a group that the block started has `ring.timeout`.
    """
    was_started = dist.is_initialized()
    yield duration(max(config.timeout, START_SECONDS))
    if dist.group.WORLD is not None and not was_started:
        c10d.set_group_timeout(dist.group.WORLD, duration(config.timeout))
        _timed_by_config.add(dist.group.WORLD)
