"""Try the ring once on known data, since some GeForce set-ups deliver zeros without an error."""

import dataclasses

import torch
from torch import Tensor

from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs.wire import SIDE, Codec
from lightning_rtx._comm.communicator import Communicator, wrong_data
from lightning_rtx._comm.executors import Executor
from lightning_rtx._comm.plan import ExchangePlanner

_PASSED, _RING_WRONG, _BACKEND_WRONG = b"P", b"R", b"B"


def self_check(
    comm: Communicator, planner: ExchangePlanner, executor: Executor, codec: Codec
) -> None:
    """Raise on every rank unless both the ring and the backend give the known mean."""
    device = planner.device
    # A tile for each rank, so that every link and every kind of hop is used.
    layout = tiling.tensor_layout((SIDE * comm.size, SIDE), codec)
    plan = dataclasses.replace(planner, buffer_size=None).plan([layout], torch.float32)
    pattern = torch.arange(layout.numel, dtype=torch.float32, device=device).sin()
    ours = pattern * (comm.rank + 1)
    theirs = ours / comm.size
    known = pattern * ((comm.size + 1) / 2)

    comm.gather(_PASSED, device)  # ranks compile their kernels first, and one may have them cached
    executor.submit(plan, ours)
    executor.join()
    with comm.contact(comm.previous):
        comm.all_reduce(theirs)

    verdict = _PASSED
    if not _is_near(theirs, known, 1e-4):
        verdict = _BACKEND_WRONG
    elif not _is_near(ours, theirs, codec.tolerance * comm.size**0.5):
        verdict = _RING_WRONG
    for member, found in zip(comm.members, comm.gather(verdict, device), strict=True):
        if found != _PASSED:
            culprit = "the ring" if found == _RING_WRONG else "the backend's own all-reduce"
            raise wrong_data(f"on rank {member}, {culprit} gave a wrong mean of known values")


def _is_near(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((found - expected).norm() <= tolerance * expected.norm())
