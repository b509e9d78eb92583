"""Make the ring's process groups, with the scheduling that suits each backend, and abort them."""

import concurrent.futures
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lightning_rtx._comm.cards import start_on, wait_for_cards
from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.helper_thread import HelperThread
from lightning_rtx._comm.timeouts import duration
from lightning_rtx._compat import distributed as c10d

_ABORT_SECONDS = 5.0
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
abandoned_groups: dict[str, dist.ProcessGroup] = {}
"""The NCCL groups of rings that were collected. All ranks must destroy one together."""


def usable_backend(backend: str) -> str:
    """The backend itself, or gloo where torch was built without NCCL, as it is on Windows."""
    return "gloo" if "nccl" in backend and not dist.is_nccl_available() else backend


def order_nccl_launches() -> None:
    """Let NCCL run all communicators' transfers in the order of their calls, to avoid a deadlock.

    It reads the variable once, at its first transfer, and from version 2.26.
    """
    if dist.is_nccl_available():
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")


def new_group(timeout: float, subgroups: Sequence[Sequence[int]] | None = None) -> Any:
    """Make a group of all ranks, or this rank's one of `subgroups`. All ranks call this."""
    is_nccl, limit = "nccl" in dist.get_backend_config(), duration(timeout)
    order_nccl_launches()
    if is_nccl:  # it may split the default communicator, which must have nothing under way
        wait_for_cards()
    # At normal priority, transfers would queue behind backward's kernels.
    options = c10d.high_priority_nccl(limit) if is_nccl else None
    with contextlib.nullcontext() if is_nccl else _starting_batch_threads():
        if subgroups is None:
            return dist.new_group(timeout=limit, pg_options=options)
        lists = [list(ranks) for ranks in subgroups]
        return dist.new_subgroups_by_enumeration(lists, limit, pg_options=options)[0]


def end_abandoned_groups(device: torch.device) -> None:
    """Destroy those that every rank has abandoned. All ranks call this together."""
    if "nccl" not in dist.get_backend_config():
        return
    names = Communicator.of(device=device).all_gather_object(list(abandoned_groups))
    for name in sorted(set(names[0]).intersection(*names)):
        group = abandoned_groups.pop(name)
        if c10d.is_alive(group):
            dist.destroy_process_group(group)


def share_loopback(comm: Communicator) -> bool:
    """Whether the ranks reach each other at 127.0.0.1, which no launcher or host name can tell."""
    return len(set(comm.all_gather_object(_network()))) == 1


def _network() -> tuple[str, int]:
    """Name this kernel and this network namespace. NCCL runs only on Linux."""
    return Path("/proc/sys/kernel/random/boot_id").read_text(), os.stat("/proc/self/ns/net").st_ino


def new_host_group(timeout: float) -> Any:
    """Make a gloo group of all ranks, which share a machine, beside an NCCL one. All call this."""
    with _starting_batch_threads(), contextlib.ExitStack() as stack:
        if _GLOO_INTERFACE not in os.environ:  # a container's own name need not lead back to it
            os.environ[_GLOO_INTERFACE] = "lo"
            stack.callback(os.environ.pop, _GLOO_INTERFACE)
        return dist.new_group(timeout=duration(timeout), backend="gloo")


def abort_nccl(groups: Sequence[dist.ProcessGroup], device: torch.device) -> None:
    """End these groups and their transfers, whose kernels would otherwise spin for ever.

    An abort can itself hang, so it is given up after a few seconds.
    """

    def abort() -> None:
        c10d.abort_groups(groups)
        wait_for_cards()  # after which the transfers' buffers may be freed

    with contextlib.closing(HelperThread()) as helper:
        concurrent.futures.wait([start_on(helper, device, abort)], _ABORT_SECONDS)


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """On Linux, a thread that starts in the block keeps its share of the CPU but preempts nobody.

    gloo's event loop spins while another thread holds a connection. If it wakes on that thread's
    core and preempts it, the link stands still for a whole time slice.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a sandbox may refuse
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
