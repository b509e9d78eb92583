"""Own a ring's process group, and a planner and an executor for each device that it serves."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._comm import hook
from lightning_rtx._comm.bucket_views import BucketViews
from lightning_rtx._comm.codecs import kernels_for
from lightning_rtx._comm.codecs.formats import CODECS
from lightning_rtx._comm.codecs.wire import EXACT, Codec
from lightning_rtx._comm.communicator import (
    Communicator,
    SingleRank,
    duration,
    timeout_for,
    timeout_setting,
)
from lightning_rtx._comm.executors import Executor, Meter, executor_for
from lightning_rtx._comm.hierarchy import Hierarchy
from lightning_rtx._comm.plan import ExchangePlanner
from lightning_rtx._comm.residuals import Residuals
from lightning_rtx._comm.self_check import self_check
from lightning_rtx._comm.tensors import TensorReducer
from lightning_rtx._compat import distributed as c10d
from lightning_rtx._compat.autograd import sparse_values
from lightning_rtx._config import RingConfig, flatten
from lightning_rtx._errors import AGREED_ERRORS, ConfigError, RingError

_rings_made: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class RingStats:
    """A snapshot of how much this rank has sent, and how long it has waited."""

    bytes_sent: int = 0
    bytes_uncompressed: int = 0
    """What the same messages would take in the gradients' own dtype."""
    wait_seconds: float = 0.0
    """Time for which the caller had nothing to do but wait for the ring."""

    @property
    def compression_ratio(self) -> float:
        return self.bytes_uncompressed / self.bytes_sent if self.bytes_sent else 1.0

    def __sub__(self, earlier: "RingStats") -> "RingStats":
        return RingStats(
            self.bytes_sent - earlier.bytes_sent,
            self.bytes_uncompressed - earlier.bytes_uncompressed,
            self.wait_seconds - earlier.wait_seconds,
        )


@dataclass(frozen=True)
class Route:
    """The planner and the executor that exchange the tensors of one device."""

    planner: ExchangePlanner
    executor: Executor


class RingEngine:
    """One compressed ring over a process group. It carries DDP's buckets and loose tensors.

    Args:
        group: With None, all ranks make a new group together. A given group is left open.
        parent: Only `branch` gives it. The branch takes its timeout, and owns its group.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | SingleRank | None,
        config: RingConfig,
        *,
        parent: Communicator | None = None,
    ) -> None:
        self.config = config
        self._owns_group = group is None or parent is not None
        self._comm: Communicator | None
        if isinstance(group, SingleRank):
            self._comm, self._serial = group, 0
        else:
            self._comm = _join(group, config, parent)
            self._serial = _rings_made[self.comm.group] = _rings_made.get(self.comm.group, 0) + 1
        self.world_size = self.comm.size
        self._routes: dict[torch.device, Route] = {}
        self._meters = [Meter()]  # the first counts what goes through the backend
        self._branches: dict[object, RingEngine] = {}
        self._warned_of_sparse = False
        self.residuals: Residuals | None = None
        """The state of error feedback. The object that knows which steps are taken assigns it."""
        self.all_reduce_calls = 0
        self._tensors = TensorReducer()
        self._models: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._bucket_views: weakref.WeakSet[BucketViews] = weakref.WeakSet()
        self._attached = 0
        self._followers: list[Callable[[DistributedDataParallel], None]] = []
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
    def is_closed(self) -> bool:
        return self._comm is None

    @property
    def stats(self) -> RingStats:
        meters = [m for engine in (self, *self._branches.values()) for m in engine._meters]
        return RingStats(
            sum(meter.bytes_sent for meter in meters),
            sum(meter.bytes_uncompressed for meter in meters),
            sum(meter.wait_seconds for meter in meters),
        )

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor, in place, by its mean over the ranks."""
        self.all_reduce_calls += 1
        self._tensors.all_reduce(self, tensors)

    def attach(
        self,
        ddp: DistributedDataParallel,
        hierarchy: Hierarchy | None = None,
        number: int | None = None,
    ) -> None:
        """Send a model's gradients through this ring.

        `number` is the prefix of its residuals' names. By default it counts the models so far.
        """
        reducer = hook.attach(self, ddp, self._attached if number is None else number, hierarchy)
        if reducer and reducer.views:
            self._bucket_views.add(reducer.views)
        self._attached += 1
        self._models.add(ddp)
        for follower in self._followers:
            follower(ddp)

    def follow_models(self, follower: Callable[[DistributedDataParallel], None]) -> None:
        """Call `follower` with each model that is attached, now or later."""
        self._followers.append(follower)
        for model in self._models:
            follower(model)

    def before_backward(self) -> None:
        """Call this as a backward starts, before it writes to the attached models' buckets."""
        for views in self._bucket_views:
            views.before_backward()

    def branch(
        self, subgroups: Sequence[Sequence[int]], role: str = "", backend: str | None = None
    ) -> "RingEngine":
        """Give the ring of this rank's subgroup. Each `role` gets a process group of its own.

        All ranks call this together. The branch counts in this ring's `stats`, and closes with it.
        """
        key = tuple(map(tuple, subgroups)), role
        if len(subgroups) == 1 and not role:
            return self
        if key not in self._branches:
            lists, timeout = [list(ranks) for ranks in subgroups], duration(self.comm.timeout)
            group, _ = dist.new_subgroups_by_enumeration(lists, timeout, backend)
            self._branches[key] = RingEngine(group, self.config, parent=self.comm)
        return self._branches[key]

    def codec_for(self, dtype: torch.dtype) -> Codec:
        """Choose the configured codec, unless it saves nothing or the gradients are float64."""
        codec = CODECS[self.config.compression]
        return codec if codec.bits < 8 * dtype.itemsize and dtype != torch.float64 else EXACT

    def require_same(self, facts: Mapping[str, Any], device: torch.device) -> None:
        """Compare these facts and the ring's settings. `device` is where this rank's work is."""
        if device.type != "cpu":
            self.comm.device = device
        self.comm.require_same({**flatten(self.config), **facts}, device)

    def route(self, device: torch.device) -> Route:
        """Give a device's route. All ranks make the first call together, for the self-check."""
        comm = self.comm
        if device not in self._routes:
            if device.type != "cpu":
                comm.device = device
            abort = comm.abort if self._owns_group else lambda: None
            executor = executor_for(comm, device, abort)
            codec = self.codec_for(torch.float32)
            planner = ExchangePlanner(
                kernels_for(device, codec),
                device,
                comm.rank,
                comm.size,
                self.config.streams,
                self.config.buffer_size,
                self._serial,
            )
            self._routes[device] = Route(planner, executor)
            try:
                with comm.starting():
                    if not comm.hosts:
                        comm.learn_hosts()
                    self_check(comm, planner, executor, codec)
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
            nbytes = sparse_values(tensor).nbytes + c10d.sparse_indices(tensor).nbytes
            nbytes *= self.world_size - 1
        else:
            nbytes = tensor.nbytes * 2 * (self.world_size - 1) // self.world_size
        self._meters[0].bytes_sent += nbytes
        self._meters[0].bytes_uncompressed += nbytes
        work = dist.all_reduce(tensor.div_(self.world_size), group=self.comm.group, async_op=True)
        future: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
        return future

    def close(self, error: BaseException | None = None, *, orderly: bool = True) -> None:
        """Free the threads, the buffers and the groups that the ring made.

        After an `error` of this rank alone, or with `orderly` false, it does not wait for the
        peers. After an error that all ranks raise it does: aborting could fail a rank that has yet
        to read our last message.
        """
        orderly = orderly and (error is None or isinstance(error, AGREED_ERRORS | SystemExit))
        comm, self._comm = self._comm, None
        if comm is None:
            return
        for branch in self._branches.values():
            branch.close(orderly=orderly)
        # The user may have destroyed all groups already.
        ends_group = self._owns_group and c10d.is_alive(comm.group)
        orderly = orderly and all(route.executor.is_idle for route in self._routes.values())
        if ends_group and orderly:
            comm.shut_down()
        elif ends_group:
            comm.abort()
        _stop(self._routes)
        if ends_group and not orderly and "nccl" in comm.backends.values():
            # Destroying the group would wait for transfers that no peer will match.
            c10d.abort_group(comm.group)
        elif ends_group:
            dist.destroy_process_group(comm.group)


def carries_ring(group: dist.ProcessGroup) -> bool:
    return group in _rings_made


def _join(
    group: dist.ProcessGroup | None, config: RingConfig, parent: Communicator | None
) -> Communicator:
    if not (dist.is_available() and dist.is_initialized()):
        raise RingError(
            "A Ring needs a process group. Call torch.distributed.init_process_group first."
        )
    timeout = parent.timeout if parent else timeout_for(config, group)
    setting = parent.timeout_setting if parent else timeout_setting(timeout, group)
    if group is None:
        try:
            group = dist.new_group(timeout=duration(timeout))
        except RuntimeError as error:
            raise RingError(
                f"The ring's group could not be formed within {setting} ({timeout:g} s). Every "
                f"rank must construct the Ring. The transport said: {error}"
            ) from error
    if not isinstance(group, dist.ProcessGroup):
        raise ConfigError(
            f"group={group!r} is not allowed: give None, or a process group that this rank is a "
            "member of. Settings are keywords, as in Ring(compression='int8')."
        )
    comm = Communicator(group, timeout, setting)
    comm.device = parent.device if parent else comm.device
    return comm


def _stop(routes: dict[torch.device, Route]) -> None:
    while routes:
        routes.popitem()[1].executor.close()
