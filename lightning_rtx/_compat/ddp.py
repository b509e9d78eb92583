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


@uses(_DDP, "_check_reducer_finalized")
def unfinished_reduction(model: DistributedDataParallel) -> RuntimeError | None:
    """If the reducer still waits for gradients, the error that the next forward would raise."""
    try:
        model._check_reducer_finalized()
    except RuntimeError as error:
        return error
    return None
