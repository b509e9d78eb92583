"""Check that an optimizer can step in host memory, and that the machine has enough of that."""

import socket

import psutil
import torch
from torch.optim import Optimizer

from lightning_rtx._comm import Communicator
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.masters import Masters
from lightning_rtx._params.optimizers import state_per_value
from lightning_rtx._step.gradients import parameters_of
from lightning_rtx._step.optimizers import is_from_torch


def check_offload(optimizer: Optimizer, masters: Masters, world: Communicator) -> None:
    """All ranks call this together. Those of one machine share its memory."""
    state, needed = state_per_value(optimizer, torch.device("cpu"), "offload.enable"), 0.0
    for parameter in parameters_of(optimizer):
        if parameter.requires_grad and (rows := masters.rows_of(parameter)) is not None:
            copies = 0.0 if parameter in optimizer.state else state
            copies += masters.is_kept(parameter) and parameter not in masters.values
            # Only torch's optimizers are stepped in pieces, with few gradients on the host at once.
            copies += not is_from_torch(optimizer)
            needed += copies * rows.numel() * masters.dtype_of(parameter).itemsize
            needed += rows.nbytes * masters.is_followed(parameter)
    ranks = world.all_gather_object(
        (socket.gethostname(), needed, psutil.virtual_memory().available)
    )
    for host in dict.fromkeys(name for name, _, _ in ranks):
        needs, free = zip(*(numbers for name, *numbers in ranks if name == host), strict=True)
        if sum(needs) > max(free):
            raise ConfigError(
                f"offload.enable needs {sum(needs) / 2**30:.3g} GiB more of host memory for the "
                f"{len(needs)} rank(s) on {host}, which has {max(free) / 2**30:.3g} GiB free. Free "
                "some, or train fewer parameters. Without sharding, each rank holds all the state."
            )
