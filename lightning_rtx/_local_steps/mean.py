"""Give a worker that saves by itself the mean of all workers' weights, for the time of its save.

The others are in their next step by then, so the run itself must stay as it is.
"""

import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_rtx._comm import as_real
from lightning_rtx._comm.cards import HostCopies, on_host
from lightning_rtx._local_steps.fragments import Piece
from lightning_rtx._local_steps.outer import OuterOptimizer
from lightning_rtx._params.masters import Masters, reconciled


class Held(NamedTuple):
    """What a worker holds of one parameter, in host memory."""

    weight: Tensor
    master: Tensor | None
    sent: Mapping[Piece, Tensor]
    """For the pieces that are on their way, the weights as they were when it sent them."""
    is_edited: bool
    """Whether the script has changed the weight since the last step."""

    def landed(self, outer: OuterOptimizer) -> Tensor:
        """Return its weights as they will be once the pieces on their way have been applied."""
        values = as_real(reconciled(self.master, self.weight)).clone()
        values = values.view(values.shape or (1,))
        for piece, sent in self.sent.items():
            values[piece.rows].sub_(sent).add_(outer.shared_rows(piece))
        return values


def mean_of(
    workers: Sequence[Held], shares: Mapping[Piece, Sequence[float]], outer: OuterOptimizer
) -> Tensor:
    """Return the weighted mean. Where the workers agree, it has their very bits."""
    first, *others = (each.landed(outer) for each in workers)
    mean = first.clone()
    for piece, (_, *weights) in shares.items():
        for theirs, weight in zip(others, weights, strict=True):
            mean[piece.rows] += (theirs[piece.rows] - first[piece.rows]) * weight
    return mean


class OwnWeights:
    """Keeps a worker's own weights while its model shows the mean, and gives them to who asks."""

    def __init__(self, masters: Masters, copies: HostCopies) -> None:
        self._masters, self._copies = masters, copies
        self._aside: dict[Tensor, tuple[Tensor, Tensor | None]] = {}
        self._writing = threading.Lock()

    def of(self, parameter: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the weight and its master in host memory. Any thread may call this."""
        with self._writing, self._copies.reading():
            if parameter in self._aside:
                return self._aside[parameter]
            return on_host(parameter), on_host(self._masters.values.get(parameter))

    def replace(self, parameter: Tensor, own: Held, values: Tensor) -> None:
        """Overwrite a parameter until `restore`."""
        with self._writing:
            self._aside[parameter] = own.weight, own.master
            self._masters.write(parameter, values)

    def restore(self) -> None:
        with self._writing:
            for parameter, (weight, master) in self._aside.items():
                parameter.data.copy_(weight)
                if master is not None:
                    self._masters.values[parameter].data.copy_(master)
            self._aside = {}
            self._copies.mark_written()
