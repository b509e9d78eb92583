"""Check at setup that a machine has the host memory that its ranks are going to take."""

import socket

import psutil

from lightning_rtx._comm import Communicator
from lightning_rtx._errors import ConfigError


def allocated_bytes(nbytes: int, *, is_pinned: bool) -> int:
    """What one tensor takes of host memory. torch rounds a pinned one up to a power of two."""
    return 1 << (nbytes - 1).bit_length() if is_pinned and nbytes else nbytes


def check_own_host_memory(needed: int) -> None:
    """Raise before an allocation for which the system would kill some process."""
    free = psutil.virtual_memory().available
    if needed > free:
        raise ConfigError(
            f"The next frozen weight needs {needed / 2**30:.3g} GiB more of host memory, "
            f"and {socket.gethostname()} has {free / 2**30:.3g} GiB free. Free some, or quantise "
            "the base."
        )


def check_host_memory(setting: str, needed: float, world: Communicator, remedy: str) -> None:
    """All ranks call this together, with the bytes that each needs."""
    ranks = world.all_gather_object(
        (socket.gethostname(), needed, psutil.virtual_memory().available)
    )
    for host in dict.fromkeys(name for name, _, _ in ranks):
        needs, free = zip(*(numbers for name, *numbers in ranks if name == host), strict=True)
        if sum(needs) > max(free):
            raise ConfigError(
                f"{setting} needs {sum(needs) / 2**30:.3g} GiB more of host memory for the "
                f"{len(needs)} rank(s) on {host}, which has {max(free) / 2**30:.3g} GiB free. Free "
                f"some, or train fewer parameters. {remedy}"
            )
