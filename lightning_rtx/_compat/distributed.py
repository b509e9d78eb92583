"""The private names of c10d and of DDP that the exchange of gradients needs."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._compat import Overrides, exists, uses

_C10D = "torch.distributed.distributed_c10d"
_GROUP = "torch.distributed.ProcessGroup"
_DDP = "torch.nn.parallel.DistributedDataParallel"


@uses(_GROUP, "_get_backend", "_device_types")
@uses("torch._C._distributed_c10d.Backend.Options", "_timeout")
def group_timeout(group: dist.ProcessGroup) -> timedelta:
    """The time after which the group's own collectives give up."""
    return group._get_backend(group._device_types[0]).options._timeout


@uses(_C10D, "_get_default_timeout")
def default_timeout(group: dist.ProcessGroup) -> timedelta:
    """The timeout that torch gives a group of this backend when nobody names one."""
    return dist.distributed_c10d._get_default_timeout(dist.get_backend(group))


@uses("torch._C._distributed_c10d.Backend.Options", "_timeout")
def high_priority_nccl(timeout: timedelta) -> Any:
    """The options of a new NCCL group whose stream has high priority."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout  # torch warns if it has to correct this
    return options


def set_group_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Where torch has the public function, the private one warns that it is deprecated."""
    getattr(dist, "set_timeout", _set_timeout_privately)(timeout, group)


@uses(_C10D, "_set_pg_timeout")
def _set_timeout_privately(timeout: timedelta, group: dist.ProcessGroup) -> None:
    dist.distributed_c10d._set_pg_timeout(timeout, group)


@uses(_GROUP, "_get_backend", "_device_types")
@uses("torch._C._distributed_c10d.Backend", "_get_sequence_number_for_group")
def sequence_number(group: dist.ProcessGroup) -> int:
    """A count that grows with each collective that this rank begins on a gloo or NCCL group."""
    backends: list[Any] = [group._get_backend(device) for device in group._device_types]
    return sum(b._get_sequence_number_for_group() for b in backends if b.name() in ("gloo", "nccl"))


@uses(_C10D, "_get_process_group_store")
def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


@uses(_C10D, "_world")
def is_alive(group: dist.ProcessGroup) -> bool:
    """False once the group has been destroyed, by itself or with the default group."""
    return group in dist.distributed_c10d._world.pg_map


@uses(_C10D, "_abort_process_group")
@uses(_GROUP, "_get_backend")
@uses(f"{_C10D}._abort_process_group", "_group_start", "_group_end")
def abort_groups(groups: Sequence[dist.ProcessGroup]) -> None:
    """Destroy NCCL groups without waiting for their transfers.

    They are aborted in one NCCL group call. One by one, their aborts may wait for each other.
    """
    backend: Any = groups[0]._get_backend(torch.device("cuda"))
    backend._group_start()
    try:
        for group in groups:
            dist.distributed_c10d._abort_process_group(group)
    finally:
        backend._group_end()


@uses(_DDP, "_ddp_params_and_buffers_to_ignore")
def names_ignored_by_ddp(module: nn.Module) -> Collection[str]:
    """The parameters and buffers that the user has told DDP to leave alone."""
    return getattr(module, "_ddp_params_and_buffers_to_ignore", ())


@contextlib.contextmanager
def ignoring_in_ddp(module: nn.Module, names: Collection[str]) -> Iterator[None]:
    """Add to those names for a DDP that is made in this context."""
    with contextlib.closing(Overrides()) as overrides:
        ignored = [*names_ignored_by_ddp(module), *names]
        overrides.set(module, "_ddp_params_and_buffers_to_ignore", ignored)
        yield


@uses(_DDP, "_module_parameters")
def reduced_parameters(model: DistributedDataParallel) -> list[Tensor]:
    """The parameters whose gradients DDP puts into buckets."""
    return [parameter for parameter in model._module_parameters if parameter.requires_grad]


@uses(_DDP, "_delay_all_reduce_params")
def delays_all_reduce(model: DistributedDataParallel) -> bool:
    return bool(model._delay_all_reduce_params)


@uses(_DDP, "_join_config", "_divide_by_initial_world_size")
def divides_by_active_ranks(model: Any) -> bool:
    """Whether the model is in a `join` that asks for the mean over the ranks that have data."""
    return model._join_config.enable and not getattr(model, "_divide_by_initial_world_size", True)


@uses(_DDP, "_use_python_reducer")
def has_python_reducer(model: DistributedDataParallel) -> bool:
    return bool(model._use_python_reducer)


@uses(_DDP, "_comm_hooks")
def has_comm_hook(model: DistributedDataParallel) -> bool:
    return bool(model._comm_hooks)


@uses(_DDP, "_comm_hooks")
def register_unlisted_comm_hook(
    model: DistributedDataParallel, state: object, hook: Callable[..., Any]
) -> None:
    """Register a hook with the reducer alone, so that a copy or a pickle of the model omits it.

    A copy gets a new reducer, which would not call a listed hook either.
    """
    model.register_comm_hook(state, hook)
    model._comm_hooks.pop()


@uses(_DDP, "_has_rebuilt_buckets", "_join_config")
def may_rebuild_buckets(model: DistributedDataParallel) -> bool:
    """Whether DDP has yet to reorder its buckets, and all ranks could do that at this point.

    Under `join` they could not: a rank that has no more batches keeps to DDP's own order.
    """
    ever_does = model.static_graph or not model.find_unused_parameters
    return ever_does and not model._has_rebuilt_buckets and not model._join_config.enable


@uses(_DDP, "_has_rebuilt_buckets")
@uses("torch.distributed.Reducer", "_rebuild_buckets")
def rebuild_buckets(model: DistributedDataParallel) -> bool:
    """Reorder the buckets as DDP's next forward would, if it is time to. This is a collective."""
    model._has_rebuilt_buckets = model.reducer._rebuild_buckets()
    return model._has_rebuilt_buckets


@uses("torch.nn.parallel.distributed", "_find_tensors")
def output_tensors(output: Any) -> Iterable[Tensor]:
    """The tensors in a model's output, as DDP finds them."""
    return torch.nn.parallel.distributed._find_tensors(output)


def can_count_uses() -> bool:
    """Whether `use_count` works. Older releases of torch have it only in their CUDA builds."""
    return exists("torch._C", "_storage_Use_Count")


@uses("torch._C", "_storage_Use_Count", since="2.10")
@uses("torch.UntypedStorage", "_cdata")
def use_count(storage: UntypedStorage) -> int:
    """The number of references to a storage, which counts each tensor that lies in it."""
    return torch._C._storage_Use_Count(storage._cdata)


_COLLECTIVES = (
    "allgather",
    "_allgather_base",
    "all_gather_single",
    "gather",
    "allreduce",
    "reduce",
    "reduce_scatter",
    "_reduce_scatter_base",
    "alltoall",
    "alltoall_base",
    "broadcast",
    "barrier",
)


def wrap_collectives(before: Callable[[str, Any, tuple[Any, ...]], None]) -> None:
    """From now on, call `before` with the name, the group and the arguments of each collective.

    It sees those that Python begins. Each version of torch has only some of these methods.
    """

    def wrap(name: str, stock: Callable[..., Any]) -> None:
        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            before(name, group, args)
            return stock(group, *args, **kwargs)

        setattr(dist.ProcessGroup, name, call)

    for name in _COLLECTIVES:
        if hasattr(dist.ProcessGroup, name):
            wrap(name, getattr(dist.ProcessGroup, name))
