"""What the ring needs from the part that runs its plans."""

from typing import Protocol

from torch import Tensor
from torch.futures import Future

from lightning_rtx._comm.plan import Plan
from lightning_rtx._comm.stats import Meter


class Executor(Protocol):
    """Runs exchanges in the order of their submission, which is the same on every rank."""

    meter: Meter

    @property
    def is_idle(self) -> bool:
        """No exchange has failed, and none needs this rank's host any more."""

    def submit(self, plan: Plan, data: Tensor, residue: Tensor | None = None) -> Future[Tensor]:
        """Start to average `data` in place, and return at once."""

    def join(self) -> None:
        """Hold the caller's further work until all exchanges are done. Raises what they raised."""

    def close(self) -> None: ...
