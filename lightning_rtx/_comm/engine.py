"""The ring's state: its group, and a planner and an executor for each device in use."""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from lightning_rtx._comm.codecs.format import Kind
from lightning_rtx._comm.codecs.select import codec_for
from lightning_rtx._comm.communicator import Communicator, SingleRank, duration
from lightning_rtx._comm.executor import Executor
from lightning_rtx._comm.plan import ExchangePlanner
from lightning_rtx._comm.residuals import Residuals
from lightning_rtx._comm.self_check import self_check
from lightning_rtx._comm.stats import Meter, RingStats
from lightning_rtx._comm.transports import executor_for
from lightning_rtx._config import RingConfig, flatten
from lightning_rtx._errors import ConfigError, RingError

_KINDS = {"none": Kind.EXACT} | {kind.name.lower(): kind for kind in Kind}
_rings_made: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Route:
    """How tensors on one device are exchanged."""

    planner: ExchangePlanner
    executor: Executor


class RingEngine:
    def __init__(self, group: dist.ProcessGroup | SingleRank | None, config: RingConfig) -> None:
        self.config = config
        self._owns_group = group is None
        self._comm: Communicator | None
        if isinstance(group, SingleRank):
            self._comm, self._serial = group, 0
        else:
            self._comm = Communicator(_join(group, config.timeout), config.timeout)
            self._serial = _rings_made[self.comm.group] = _rings_made.get(self.comm.group, 0) + 1
        self.world_size = self.comm.size
        self._routes: dict[torch.device, Route] = {}
        self._meters = [Meter()]  # the first counts what goes through the backend
        self._branches: dict[object, RingEngine] = {}
        self._warned_of_sparse = False
        self.residuals: Residuals | None = None
        """Set by the scaler that is linked to the ring."""
        weakref.finalize(self, _stop, self._routes)
        # Over NCCL the comparison needs a card, so it waits for the first tensors.
        if self.comm.has_gloo:
            try:
                self.require_same({}, torch.device("cpu"))
                self.comm.learn_hosts()
            except RingError:
                self.close()
                raise

    @property
    def comm(self) -> Communicator:
        if self._comm is None:
            raise RingError("This ring is closed. Make a new Ring, and wrap the model anew.")
        return self._comm

    @property
    def stats(self) -> RingStats:
        meters = [m for engine in (self, *self._branches.values()) for m in engine._meters]
        return RingStats(
            sum(meter.bytes_sent for meter in meters),
            sum(meter.bytes_uncompressed for meter in meters),
            sum(meter.wait_seconds for meter in meters),
        )

    def branch(
        self, subgroups: Sequence[Sequence[int]], role: str = "", backend: str | None = None
    ) -> "RingEngine":
        """The ring of this rank's team, on a group of its own for each `role`.

        All ranks call this together. It is counted and closed with this ring.
        """
        key = tuple(map(tuple, subgroups)), role
        if len(subgroups) == 1 and not role:
            return self
        if key not in self._branches:
            lists, timeout = [list(team) for team in subgroups], duration(self.config.timeout)
            group, _ = dist.new_subgroups_by_enumeration(lists, timeout, backend)
            self._branches[key] = RingEngine(group, self.config)
            self._branches[key]._owns_group = True
        return self._branches[key]

    def kind_for(self, dtype: torch.dtype) -> Kind:
        """Whoever trains in float64 wants the digits, and a half type saves nothing on another."""
        kind = _KINDS[self.config.compression]
        saves = kind.row_bytes(2) < 2 * dtype.itemsize
        return kind if saves and dtype != torch.float64 else Kind.EXACT

    def require_same(self, facts: Mapping[str, Any], device: torch.device) -> None:
        self.comm.require_same({**flatten(self.config), **facts}, device)

    def route(self, device: torch.device) -> Route:
        """The first call for a device runs the self-check, so all ranks must make it together."""
        comm = self.comm
        if device not in self._routes:
            abort = comm.abort if self._owns_group else lambda: None
            executor = executor_for(comm, device, abort)
            planner = ExchangePlanner(
                codec_for(device),
                device,
                comm.rank,
                comm.size,
                self.config.streams,
                self.config.buffer_size,
                self._serial,
            )
            self._routes[device] = Route(planner, executor)
            try:
                if not comm.hosts:
                    comm.learn_hosts()
                self_check(comm, planner, executor, self.kind_for(torch.float32))
            except BaseException:
                self.close()  # a ring that has not passed must never carry a gradient
                raise
            executor.meter = Meter()  # the check is not the user's traffic
            self._meters.append(executor.meter)
        return self._routes[device]

    def backend_mean(self, tensor: Tensor) -> Future[Tensor]:
        """Average in place with the backend's own all-reduce."""
        if tensor.is_sparse and self.config.enable and not self._warned_of_sparse:
            self._warned_of_sparse = True
            warnings.warn(
                "Sparse gradients bypass the ring: the backend's own all-reduce carries them, "
                "uncompressed. Dense gradients are not affected.",
                stacklevel=1,
            )
        if tensor.is_sparse:  # each rank's entries go to every other
            nbytes = (tensor._values().nbytes + tensor._indices().nbytes) * (self.world_size - 1)
        else:
            nbytes = tensor.nbytes * 2 * (self.world_size - 1) // self.world_size
        self._meters[0].bytes_sent += nbytes
        self._meters[0].bytes_uncompressed += nbytes
        work = dist.all_reduce(tensor.div_(self.world_size), group=self.comm.group, async_op=True)
        future: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
        return future

    def close(self, *, orderly: bool = True) -> None:
        """With `orderly` false, assume that the peers will not come."""
        comm, self._comm = self._comm, None
        if comm is None:
            return
        for branch in self._branches.values():
            branch.close(orderly=orderly)
        # The user may have destroyed all groups already.
        ends_group = self._owns_group and comm.group in dist.distributed_c10d._world.pg_map
        orderly = orderly and all(route.executor.is_idle for route in self._routes.values())
        if ends_group and orderly:
            comm.shut_down()
        elif ends_group:
            comm.abort()
        _stop(self._routes)
        if ends_group and not orderly and "nccl" in comm.backends.values():
            # Destroying the group would wait for transfers that no peer will match.
            dist.distributed_c10d._abort_process_group(comm.group)
        elif ends_group:
            dist.destroy_process_group(comm.group)


def _join(group: dist.ProcessGroup | None, timeout: float) -> dist.ProcessGroup:
    if not (dist.is_available() and dist.is_initialized()):
        raise RingError(
            "A Ring needs a process group. Call torch.distributed.init_process_group first."
        )
    if group is None:
        try:
            made: dist.ProcessGroup = dist.new_group(timeout=duration(timeout))
        except RuntimeError as error:
            raise RingError(
                f"The ring's group could not be formed within ring.timeout ({timeout:g} s). Every "
                f"rank must construct the Ring. The transport said: {error}"
            ) from error
        return made
    if not isinstance(group, dist.ProcessGroup):
        raise ConfigError(
            f"group={group!r} is not allowed: give None, or a process group that this rank is a "
            "member of. Settings are keywords, as in Ring(compression='int8')."
        )
    return group


def _stop(routes: dict[torch.device, Route]) -> None:
    while routes:
        routes.popitem()[1].executor.close()
