"""Group the ranks into the workers of local steps, with one ring inside each and one between."""

import itertools
import socket
from collections.abc import Sequence

from lightning_rtx._comm.communicator import Communicator, SingleRank
from lightning_rtx._comm.engine import RingEngine
from lightning_rtx._errors import ConfigError


def workers_of(machines: Sequence[tuple[int | None, str]]) -> list[range]:
    """Give each machine's ranks, or each rank by itself if there is only one machine.

    For each rank, `machines` has the number of ranks that the launcher reports on its machine, and
    its host's name. The names count only without a launcher, since containers may share one.
    """
    workers: list[range] = []
    has_sizes = all(size for size, _ in machines)
    first = 0
    for key, run in itertools.groupby(machines, lambda each: each[not has_sizes]):
        stop = first + len(list(run))
        size = key if isinstance(key, int) else stop - first
        workers += [range(start, min(start + size, stop)) for start in range(first, stop, size)]
        first = stop
    return workers if len(workers) > 1 else [range(rank, rank + 1) for rank in range(first)]


class Workers:
    """All ranks make this together. A worker's first rank is its leader."""

    def __init__(self, engine: RingEngine) -> None:
        self.world = comm = engine.comm
        if comm.size != Communicator.of().size:
            raise ConfigError("local_steps spans all ranks, so it cannot be given a process group.")
        self.ranks = workers_of(comm.all_gather_object((engine.machine_size, socket.gethostname())))
        self.own = next(index for index, ranks in enumerate(self.ranks) if comm.rank in ranks)
        self.inner = (
            engine.branch(self.ranks)
            if len(self.ranks) < comm.size
            else RingEngine(SingleRank(), engine.config)
        )
        """It averages gradients within this rank's worker."""
        leaders = [ranks[0] for ranks in self.ranks]
        others = [[rank] for rank in range(comm.size) if rank not in leaders]
        between = engine.branch([leaders, *others], "workers")
        self.outer = between if comm.rank in leaders else None
        """On a leader, the ring that joins it to the other leaders."""
