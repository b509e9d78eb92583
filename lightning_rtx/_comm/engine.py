"""Own a ring's process group, and a planner and an executor for each device that it serves."""

import contextlib
import math
import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rtx._comm.activity import ring_groups
from lightning_rtx._comm.bucket_views import BucketViews
from lightning_rtx._comm.cards import with_index
from lightning_rtx._comm.codecs import Kernels, codec_for, kernels_for
from lightning_rtx._comm.codecs.reference import TorchKernels
from lightning_rtx._comm.codecs.wire import Op
from lightning_rtx._comm.communicator import Communicator, SingleRank
from lightning_rtx._comm.executors import Executor, executor_for
from lightning_rtx._comm.groups import (
    abandoned_groups,
    abort_nccl,
    new_group,
    new_host_group,
    share_loopback,
)
from lightning_rtx._comm.pipeline import Meter
from lightning_rtx._comm.plan import ExchangePlanner
from lightning_rtx._comm.residuals import Residuals
from lightning_rtx._comm.self_check import self_check, unless_hung
from lightning_rtx._comm.tensors import sparse_mean
from lightning_rtx._comm.timeouts import timeout_for, timeout_setting
from lightning_rtx._compat import distributed as c10d
from lightning_rtx._config import RingConfig, flatten
from lightning_rtx._errors import AGREED_ERRORS, ConfigError, RingError


@dataclass(frozen=True)
class RingStats:
    """A snapshot of how much this rank has sent, and how long it has waited."""

    bytes_sent: int = 0
    bytes_uncompressed: int = 0
    """What the same messages would take in the gradients' own dtype."""
    wait_seconds: float = 0.0
    """Time for which the caller had nothing to do but wait for the ring.

    Over NCCL it leaves out the waits for sharded weights and for local steps.
    """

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
        machine_size: The number of ranks on this machine. By default it is torchrun's.
        parent: Only `branch` gives it. The branch takes its timeout, and owns its group.
        on_connected: It is called on all ranks together, after the group's first message.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | SingleRank | None,
        config: RingConfig,
        machine_size: int | None = None,
        *,
        parent: Communicator | None = None,
        on_connected: Callable[[Communicator, torch.device], None] | None = None,
    ) -> None:
        self.config, self._on_connected = config, on_connected
        self.machine_size = machine_size or int(os.environ.get("LOCAL_WORLD_SIZE") or 0) or None
        self._settings = flatten(config)
        self._owns_group = group is None or parent is not None
        self._comm: Communicator | None
        if isinstance(group, SingleRank):
            self._comm, self._serial = group, 0
        else:
            self._comm = _join(group, config, parent)
            self._serial = ring_groups[self.comm.group] = ring_groups.get(self.comm.group, 0) + 1
        self.world_size = self.comm.size
        self._routes: dict[torch.device, Route] = {}
        self.meter = Meter()
        """It counts what no executor does: the backend's bytes, and the hook's own time."""
        self._meters = [self.meter]
        self._branches: dict[object, RingEngine] = {}
        self._host_comm: Communicator | None = None
        self._warned_of_sparse = False
        self.residuals: Residuals | None = None
        """The state of error feedback. The object that knows which steps are taken assigns it."""
        self.on_last_bucket: Callable[[], None] = lambda: None
        """It is called when backward has no more to compute, and before it waits for the ranks."""
        self.before_close: Callable[[], Callable[[], None] | None] = lambda: None
        """A weak reference to a call that waits for exchanges which outlast a step."""
        self._bucket_views: weakref.WeakKeyDictionary[BucketViews, None]
        self._bucket_views = weakref.WeakKeyDictionary()
        """In the order of the models, since each rebuilds its buckets in a collective."""
        self.model_count = 0
        self.comm.keeps_helper = True
        self._made = [self.comm] if self._owns_group else []
        """The groups that it has made, and must end."""
        weakref.finalize(self, _stop, self._routes)
        weakref.finalize(self, _drop, self._routes, self._made, os.getpid()).atexit = False
        # Over NCCL the comparison needs a card, so it waits for the first tensors.
        if self.comm.has_gloo:
            try:
                self.comm.require_same(self._settings)
                self.comm.learn_hosts(self.machine_size)
                if on_connected:
                    on_connected(self.comm, torch.device("cpu"))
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
        meters = self._all_meters()
        return RingStats(
            sum(meter.bytes_sent for meter in meters),
            sum(meter.bytes_uncompressed for meter in meters),
            sum(meter.wait_seconds for meter in meters),
        )

    @property
    def host_seconds(self) -> float:
        """Time in which the caller's thread was starting exchanges, and not running backward."""
        return sum(meter.host_seconds for meter in self._all_meters())

    def _all_meters(self) -> list[Meter]:
        return [meter for engine in (self, *self._branches.values()) for meter in engine._meters]

    def add_model(self, views: BucketViews | None) -> None:
        """Count a model whose hook sends through this ring."""
        self.model_count += 1
        if views:
            self._bucket_views[views] = None

    def before_backward(self) -> None:
        """Call this as a backward starts, before it writes to the attached models' buckets."""
        for views in self._bucket_views:
            views.before_backward()

    def branch(
        self, subgroups: Sequence[Sequence[int]], role: str = "", **settings: Any
    ) -> "RingEngine":
        """Give the ring of this rank's subgroup. Each `role` gets a process group of its own.

        All ranks call this together. The branch counts in this ring's `stats`, and closes with it.
        `settings` are those in which its config differs.
        """
        key = tuple(map(tuple, subgroups)), role
        if len(subgroups) == 1 and not role:
            return self
        if key not in self._branches:
            group = new_group(self.comm.timeout, subgroups)
            config = self.config.model_copy(update=settings)
            self._branches[key] = RingEngine(group, config, self.machine_size, parent=self.comm)
        return self._branches[key]

    @property
    def host_comm(self) -> Communicator:
        """The ring's ranks, for messages that the host knows. See `open_host_group`."""
        return self._host_comm or self.comm

    def open_host_group(self) -> None:
        """Give `host_comm` a gloo group, since over NCCL a message waits for all queued work.

        All ranks call this together. Between machines it does nothing, because there gloo may not
        find its way where NCCL does. Nor does it on a given group, which may lack some ranks.
        """
        comm = self.comm
        if self._host_comm or comm.has_gloo or not self._owns_group or comm.size == 1:
            return
        if comm.is_one_machine and dist.is_gloo_available() and share_loopback(comm):
            group = new_host_group(comm.timeout)
            self._host_comm = Communicator(group, comm.timeout, comm.timeout_setting)
            self._host_comm.hosts, self._host_comm.keeps_helper = comm.hosts, True
            self._made.append(self._host_comm)

    def require_same(self, facts: Mapping[str, Any], device: torch.device) -> None:
        """Compare these facts and the ring's settings. `device` is where this rank's work is."""
        self._connect(device)
        self.comm.require_same({**self._settings, **facts}, device)

    @property
    def algorithm(self) -> str:
        """`ring` or `direct`. With `auto`, it is known once the ranks have compared anything."""
        if self.config.algorithm != "auto":
            return self.config.algorithm
        # A ring rounds once for each rank, which on eight would double what int2 costs in loss.
        return "direct" if self.comm.is_one_machine or self.config.compression == "int2" else "ring"

    def route(self, device: torch.device) -> Route:
        """Give a device's route. All ranks make the first call together, for the self-check."""
        comm = self.comm
        if device not in self._routes:
            try:
                with comm.starting():
                    self._connect(device)
                    route = self._routes[device] = self._new_route(device)
                    codec = codec_for(self.config.compression_for(math.inf), torch.float32)
                    self_check(comm, route.planner, route.executor, codec)
            except BaseException as error:
                self.close(error)  # a ring that has not passed must never carry a gradient
                raise
            route.executor.pipeline.meter = Meter()  # the check is not the user's traffic
            self._meters.append(route.executor.pipeline.meter)
        return self._routes[device]

    def _connect(self, device: torch.device) -> None:
        """Send the group's first message, unless that is done. Over NCCL it needs a card."""
        comm = self.comm
        if device.type != "cpu":
            comm.device = with_index(device)
        if not comm.hosts:
            learn_hosts = partial(comm.learn_hosts, self.machine_size)
            unless_hung(comm, comm.comm_device(device), learn_hosts)
            if self._on_connected:
                self._on_connected(comm, device)

    def _new_route(self, device: torch.device) -> Route:
        comm, config, is_direct = self.comm, self.config, self.algorithm == "direct"
        # On a group that others use, our thread's collectives could overtake theirs. And between
        # two ranks an all-to-all is one send each way, which gloo starts sooner by itself.
        is_alone = self._owns_group and not self._routes
        executor = executor_for(
            comm,
            device,
            config.streams,
            comm.abort if self._owns_group else lambda: None,
            gloo_collectives=is_direct and is_alone and comm.size > 2,
        )
        unused = {Op.ACCUMULATE} if is_direct or comm.size == 2 else {Op.SUM}
        ops = tuple(op for op in Op if op not in unused)
        planner = ExchangePlanner(
            partial(_kernels, config, device, ops),
            device,
            comm.rank,
            comm.size,
            is_direct,
            config.streams,
            config.buffer_size,
            self._serial,
        )
        return Route(planner, executor)

    def backend_mean(self, tensor: Tensor) -> None:
        """Average in place, exactly, with the backend's own collectives."""
        if tensor.is_sparse and self.config.enable and not self._warned_of_sparse:
            self._warned_of_sparse = True
            warnings.warn(
                "Sparse gradients bypass the ring: the backend's own all-gather carries them, "
                "uncompressed. Dense gradients are not affected.",
                stacklevel=1,
            )
        if tensor.is_sparse:
            nbytes = sparse_mean(self.comm, tensor)
        else:
            nbytes = tensor.nbytes * 2 * (self.world_size - 1) // self.world_size
            self.comm.all_reduce(tensor.div_(self.world_size))
        self.meter.bytes_sent += nbytes
        self.meter.bytes_uncompressed += nbytes

    def close(self, error: BaseException | None = None, *, orderly: bool = True) -> None:
        """Free the threads, the buffers and the groups that the ring made.

        After an `error` of this rank alone, or with `orderly` false, it does not wait for the
        peers. After an error that all ranks raise it does: aborting could fail a rank that has yet
        to read our last message.
        """
        orderly = orderly and (error is None or isinstance(error, AGREED_ERRORS | SystemExit))
        if orderly and self._comm and (finish := self.before_close()):
            with contextlib.suppress(RingError):  # nobody needs their result any more
                finish()
        if self._comm is None:
            return
        engines = [each for each in (*self._branches.values(), self) if not each.is_closed]
        routes = [route for engine in engines for route in engine._routes.values()]
        # The groups' transfers take turns, so one that is stuck may hold up all the others.
        orderly = orderly and all(route.executor.is_idle for route in routes)
        device = self.comm.comm_device()
        stuck = []
        for comm in [comm for engine in engines for comm in engine._stop_using_groups(orderly)]:
            if orderly or "nccl" not in comm.backends.values():
                dist.destroy_process_group(comm.group)
            else:  # destroying it would wait for transfers that no peer will match
                stuck.append(comm.group)
        if stuck:
            abort_nccl(stuck, device)

    def _stop_using_groups(self, orderly: bool) -> list[Communicator]:
        """Stop this ring's own executors, and give the groups that it has made and must end."""
        comm, self._comm = self.comm, None
        comm.before_collective = None
        made = _take_living(self._made)
        for each in (comm, *made):
            each.end_helper()
        for each in made:
            if orderly:
                each.shut_down()
            else:
                each.abort()
        _stop(self._routes)
        return made


def _kernels(
    config: RingConfig, device: torch.device, ops: tuple[Op, ...], dtype: torch.dtype
) -> Kernels:
    if not dtype.is_floating_point:  # a quantised weight's bytes, which are only ever copied
        return TorchKernels()
    codec = codec_for(config.compression_for(math.inf), dtype)
    return kernels_for(device, codec, dtype, ops, config.has_feedback)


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
            group = new_group(timeout)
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


def _take_living(made: list[Communicator]) -> list[Communicator]:
    """Empty the list. The user may have destroyed all groups already."""
    living = [each for each in made if not each.is_aborted and c10d.is_alive(each.group)]
    made.clear()
    return living


def _drop(routes: dict[torch.device, Route], made: list[Communicator], process: int) -> None:
    """End the groups of a ring that was collected without a call of `close`."""
    if process != os.getpid():
        return
    _stop(routes)
    for comm in _take_living(made):
        if "nccl" in comm.backends.values():
            abandoned_groups[comm.group.group_name] = comm.group
        else:
            comm.shut_down()
            dist.destroy_process_group(comm.group)
