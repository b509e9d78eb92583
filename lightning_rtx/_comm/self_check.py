"""Try a link before it carries a gradient: on some GeForce set-ups it hangs, or delivers zeros."""

import concurrent.futures
import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from concurrent.futures import Future

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rtx._comm import tiling
from lightning_rtx._comm.cards import start_on, wait_for_cards
from lightning_rtx._comm.codecs.wire import SIDE, Codec
from lightning_rtx._comm.communicator import Communicator, wrong_data
from lightning_rtx._comm.executors import Executor
from lightning_rtx._comm.groups import abort_nccl
from lightning_rtx._comm.helper_thread import HelperThread
from lightning_rtx._comm.plan import ExchangePlanner
from lightning_rtx._comm.store import Arrival, StoreClient
from lightning_rtx._compat.distributed import store_of
from lightning_rtx._errors import AgreedRingError, RingError

HANG_SECONDS = 45.0
"""Counted from the arrival of the last rank. It includes the time in which NCCL connects."""
_POLL_SECONDS = 0.05
_PASSED, _RING_WRONG, _BACKEND_WRONG = b"P", b"R", b"B"

_checks: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


def check_link(device: torch.device) -> None:
    """Send the first message over the default group, before a framework does that unwatched.

    All ranks call this together. It does nothing over gloo, whose start has used the link.
    """
    comm = Communicator.of(device=device)
    is_nccl = comm.backends.get(device.type) == "nccl"
    if is_nccl and comm.size > 1 and not _checks.get(comm.group):
        unless_hung(comm, device, lambda: _check_backend(comm, device))


def _check_backend(comm: Communicator, device: torch.device) -> None:
    ones = torch.ones(SIDE * SIDE, dtype=torch.float32, device=device)
    comm.all_reduce(ones)
    if not (ones == comm.size).all():
        raise wrong_data("the backend's own all-reduce gave a wrong sum of known values")


def self_check(
    comm: Communicator, planner: ExchangePlanner, executor: Executor, codec: Codec
) -> None:
    """Raise on every rank unless both the ring and the backend give the known mean."""
    device = planner.device
    # A tile for each rank, so that every link and every kind of hop is used.
    layout = tiling.tensor_layout((SIDE * comm.size, SIDE), codec)
    # Planning compiles the kernels, which may take minutes on one rank and no time on another.
    plan = dataclasses.replace(planner, buffer_size=None).plan([layout], torch.float32)

    def exchange() -> None:
        pattern = torch.arange(layout.numel, dtype=torch.float32, device=device).sin()
        ours = pattern * (comm.rank + 1)
        theirs = ours / comm.size
        executor.submit(plan, ours)
        executor.join()
        with comm.contact(comm.previous):
            comm.all_reduce(theirs)

        verdict = _PASSED
        if not _is_near(theirs, pattern * ((comm.size + 1) / 2), 1e-4):
            verdict = _BACKEND_WRONG
        elif not _is_near(ours, theirs, codec.tolerance * comm.size**0.5):
            verdict = _RING_WRONG
        for member, found in zip(comm.members, comm.gather(verdict, device), strict=True):
            if found != _PASSED:
                culprit = "the ring" if found == _RING_WRONG else "the backend's own all-reduce"
                evidence = f"on rank {member}, {culprit} gave a wrong mean of known values"
                raise AgreedRingError(*wrong_data(evidence).args)

    unless_hung(comm, device, exchange)


def _is_near(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((found - expected).norm() <= tolerance * expected.norm())


def unless_hung(comm: Communicator, device: torch.device, transfers: Callable[[], None]) -> None:
    """Run `transfers` on all ranks, and raise if they hang although all ranks have begun them.

    A rank that is late is no fault of the link. It is waited for as long as the timeout allows.
    """
    if comm.size == 1:
        transfers()
        return
    # Over NCCL, DDP returns with its broadcast of all weights only queued, and ours would follow.
    wait_for_cards()
    number = _checks[comm.group] = _checks.get(comm.group, 0) + 1
    with contextlib.closing(HelperThread()) as helper:
        outcome = start_on(helper, device, transfers)
        _wait_until_all_have_begun(comm, f"check {number}", outcome)
        concurrent.futures.wait([outcome], HANG_SECONDS)
    if outcome.done():
        outcome.result()
        return
    backend = comm.backends.get(device.type, "the backend")
    if backend == "nccl":
        comm.is_aborted = True
        abort_nccl([comm.group], device)
    raise RingError(
        f"The link hangs: all {comm.size} ranks began the start-up check over {backend}, and it "
        f"did not end within {HANG_SECONDS:g} s. On GeForce cards the usual cause is faulty "
        "peer-to-peer access in NCCL: set NCCL_P2P_DISABLE=1. If NCCL still hangs, use gloo, as in "
        "RTXStrategy(process_group_backend='gloo'). Across machines, check the firewall, and name "
        "the interface in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME."
    )


def _wait_until_all_have_begun(comm: Communicator, key: str, outcome: Future[None]) -> None:
    """Return sooner if the transfers end, as they do when a rank has died."""
    client, rank = StoreClient(store_of(comm.group), "link"), comm.members[comm.rank]
    with contextlib.closing(client.helper):
        try:
            arrival = Arrival(client, key, rank, comm.members, comm.timeout)
            while concurrent.futures.wait([outcome], _POLL_SECONDS).not_done:
                if arrival.have_all_come():
                    return
        except dist.DistError:  # rank 0 serves the store, and the transfers will fail without it
            return
