"""Check that an optimizer can step in host memory, and that the machine has enough of that."""

import torch
from torch.optim import Optimizer

from lightning_rtx._comm import Communicator
from lightning_rtx._params.host_memory import allocated_bytes, check_host_memory
from lightning_rtx._params.masters import Masters
from lightning_rtx._params.optimizers import state_per_value
from lightning_rtx._params.stepping import PIECES
from lightning_rtx._step.gradients import parameters_of
from lightning_rtx._step.optimizers import is_from_torch


def check_offload(optimizer: Optimizer, masters: Masters, world: Communicator) -> None:
    """All ranks call this together. Those of one machine share its memory."""
    if not masters.offloads:
        return
    state = state_per_value(optimizer, torch.device("cpu"), "offload.enable")
    lasting, passing = 0.0, [0]
    for parameter in parameters_of(optimizer):
        if not parameter.requires_grad or (rows := masters.rows_of(parameter)) is None:
            continue
        exact = rows.numel() * masters.dtype_of(parameter).itemsize
        copy = allocated_bytes(exact, is_pinned=parameter.is_cuda)
        if parameter not in optimizer.state:
            lasting += state * exact
        master = masters.values.get(parameter)
        if masters.is_kept(parameter) and not (master is not None and master.is_pinned()):
            lasting += max(0, copy - (0 if master is None else master.nbytes))  # which it replaces
        if masters.is_followed(parameter):
            lasting += allocated_bytes(rows.nbytes, is_pinned=parameter.is_cuda)
        # A step copies the gradient, and the weight if that has no master.
        passing.append(copy if masters.is_kept(parameter) else 2 * copy)
    # Only torch's optimizers are stepped in pieces, each of which ends with a whole parameter.
    in_a_piece = min(sum(passing) / PIECES + max(passing), sum(passing))
    needed = lasting + (in_a_piece if is_from_torch(optimizer) else sum(passing))
    remedy = "Without sharding, each rank holds all the state."
    check_host_memory("offload.enable", needed, world, remedy)
