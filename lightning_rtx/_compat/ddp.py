"""The private names of `DistributedDataParallel` that follow and replay its forward."""

import inspect
from collections.abc import Callable

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._compat import uses
from lightning_rtx._compat.autograd import at_end_of_backward

_DDP = "torch.nn.parallel.DistributedDataParallel"


def takes_bucket_list() -> bool:
    """Whether this torch lets each of DDP's buckets have a limit of its own."""
    return "bucket_cap_mb_list" in inspect.signature(DistributedDataParallel.__init__).parameters


def after_reducer(callback: Callable[[], None], turns: int = 3) -> None:
    """Call `callback` at the end of this backward, once DDP has written the averaged gradients.

    Autograd runs its final callbacks in the order in which they were queued. The reducer queues
    its own later than ours, and under `static_graph` from inside another one.
    """
    at_end_of_backward(lambda: after_reducer(callback, turns - 1) if turns else callback())


@uses(_DDP, "_join_config")
def has_joined(model: DistributedDataParallel) -> bool:
    """Whether the model has entered a `join`, in which some ranks may take fewer steps."""
    return bool(model._join_config.enable)


@uses(_DDP, "_active_ddp_module")
def running_model() -> DistributedDataParallel | None:
    """The model inside whose forward the caller is."""
    return DistributedDataParallel._active_ddp_module


@uses(_DDP, "_static_graph_delay_allreduce_enqueued")
def is_recording_static_graph(model: DistributedDataParallel) -> bool:
    return model.static_graph and not model._static_graph_delay_allreduce_enqueued


@uses(_DDP, "_pre_forward", "_post_forward")
def replay_forward(
    model: DistributedDataParallel, output: Tensor, syncs: bool, *, has_begun: bool
) -> Tensor:
    """Do what DDP does around its module's forward, as if that had returned `output`."""
    before, model.require_backward_grad_sync = model.require_backward_grad_sync, syncs
    try:
        if not has_begun:
            model._pre_forward(None)
        return model._post_forward(output)
    finally:
        model.require_backward_grad_sync = before


@uses(_DDP, "_check_sync_bufs_pre_fwd")
def will_broadcast_buffers(model: DistributedDataParallel) -> bool:
    return bool(model._check_sync_bufs_pre_fwd())


@uses(_DDP, "_sync_buffers")
def broadcast_buffers(model: DistributedDataParallel) -> None:
    """Do now what the next forward would do first, if it is due. This is a collective."""
    if will_broadcast_buffers(model):
        model._sync_buffers()
        model.require_forward_param_sync = False


@uses("torch.distributed.Reducer", "_autograd_hook")
def mark_ready(model: DistributedDataParallel, index: int) -> None:
    """Tell the reducer, from inside a backward, that a parameter's gradient is as it will stay."""
    model.reducer._autograd_hook(index)  # type: ignore[attr-defined]


@uses(_DDP, "_has_rebuilt_buckets")
@uses("torch.distributed.Reducer", "_reset_state")
def reset_reducer(model: DistributedDataParallel) -> None:
    """Forget a backward that was cut short. All ranks must, since the buckets are then rebuilt."""
    model.reducer._reset_state()
    model._has_rebuilt_buckets = False


@uses(_DDP, "_check_reducer_finalized")
def unfinished_reduction(model: DistributedDataParallel) -> RuntimeError | None:
    """If the reducer still waits for gradients, the error that the next forward would raise."""
    try:
        model._check_reducer_finalized()
    except RuntimeError as error:
        return error
    return None
