"""Stage 3: autograd saves a note in place of a whole weight, and backward gathers it again."""

import contextlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_rtx._params.sharding.rows import Sharded


class _Note(NamedTuple):
    source: Sharded
    dtype: torch.dtype
    view: tuple[Any, ...]


def forgetting(
    unsharded: Mapping[Sharded, Tensor], fetch: Callable[[Sharded], Tensor]
) -> AbstractContextManager[Any]:
    """For the forward that uses `unsharded`."""
    if torch._C._autograd._top_saved_tensors_default_hooks(False):
        return contextlib.nullcontext()  # a checkpoint's, which saves nothing, or the user's own
    # Addresses and ids, since autograd keeps these hooks, and they must not keep the weights.
    by_address = {whole.data_ptr(): each for each, whole in unsharded.items() if whole.numel()}
    by_edge = {(id(w.grad_fn), w.output_nr): each for each, w in unsharded.items() if w.grad_fn}

    def source_of(tensor: Tensor) -> Sharded | None:
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
            return None
        base = tensor if tensor._base is None else tensor._base
        if (node := base.grad_fn) is not None and node.name() == "ToCopyBackward0":  # by autocast
            parent, number = node.next_functions[0]
            found = by_edge.get((id(parent), number))
            is_cast = found and base.is_contiguous() and base.device == found.parameter.device
            return found if is_cast else None
        found = by_address.get(tensor.untyped_storage().data_ptr())
        return found if found and tensor.dtype == found.parameter.dtype else None

    def pack(tensor: Tensor) -> Any:
        if source := source_of(tensor):
            return _Note(
                source, tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
            )
        return tensor.detach(), tensor._version

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, _Note):
            return fetch(packed.source).to(packed.dtype).as_strided(*packed.view)
        tensor, version = packed
        if tensor._version != version:  # under any hook, autograd leaves this check out
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(tensor.shape)}."
            )
        return tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
