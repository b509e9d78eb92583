"""The ranks and the device of a run."""

from dataclasses import dataclass

import torch

from lightning_rtx._comm import Communicator, ProcessGroup, SingleRank
from lightning_rtx._errors import ConfigError


def check_device(device: torch.device) -> None:
    if device.type == "mps":
        raise ConfigError(
            "Apple's MPS cannot be used with lightning-rtx: it has no float64, in which the ranks "
            "agree on a step, and it is one device. Use the stock classes there, or the CPU."
        )


@dataclass(frozen=True)
class World:
    """Where a run takes place. A `size` of None leaves it to the process group, at each call."""

    size: int | None = 1
    machine_size: int | None = 1
    """The ranks on this machine. It is None where no launcher tells, and host names then do."""
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    group: ProcessGroup | None = None
    """The ranks that average gradients and agree on steps, if the user has named those."""

    def __post_init__(self) -> None:
        check_device(self.device)
        if self.device.type == "cpu":  # Accelerate says "cpu:0", to which every move is a copy
            object.__setattr__(self, "device", torch.device("cpu"))

    def comm(self, group: ProcessGroup | None = None, timeout: float | None = None) -> Communicator:
        """A run on one device waits for nobody, also in a process that has a group."""
        device = None if self.device.type == "cpu" else self.device
        return SingleRank() if self.size == 1 else Communicator.of(group, timeout, device)
