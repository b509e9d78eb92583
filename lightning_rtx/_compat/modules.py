"""The private names of torch that are needed to transform a model and to shard its parameters."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from lightning_rtx._compat import uses

F = TypeVar("F", bound=Callable[..., Any])


@uses("torch.nn.Module", "_parameters")
def parameter_dict(module: nn.Module) -> dict[str, Any]:
    """The dictionary in which a module keeps its own parameters. It takes any tensor."""
    return module._parameters


@uses("torch.nn.Module", "_buffers")
def buffer_dict(module: nn.Module) -> dict[str, Any]:
    return module._buffers


@uses("torch.nn.Module", "_buffers", "_parameters")
def own_tensors(
    modules: Iterable[nn.Module], are_buffers: Iterable[bool], names: Iterable[str]
) -> list[Any]:
    """Look up a buffer or a parameter in each module, without a loop in Python."""
    holders = map(("_parameters", "_buffers").__getitem__, are_buffers)
    return list(map(dict.get, map(getattr, modules, holders), names))


@uses("torch.nn.Module", "_apply")
def convert_own_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Do what `Module.to` does, with this function, and leave the submodules alone."""
    nn.Module._apply(module, convert, recurse=False)


@uses("torch.nn.Module", "_forward_pre_hooks")
def forward_pre_hooks(module: nn.Module) -> Iterable[Callable[..., Any]]:
    return module._forward_pre_hooks.values()


@uses("torch.nn.modules.batchnorm", "_NormBase")
def is_batch_or_instance_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)


@uses("torch.nn.modules.batchnorm", "_BatchNorm")
def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


@uses("torch.nn.modules.dropout", "_DropoutNd")
def dropout_rate(module: nn.Module) -> float:
    """It is 0 for a module that is no dropout layer."""
    return module.p if isinstance(module, nn.modules.dropout._DropoutNd) else 0.0


@uses("torch.nn.modules.conv", "_ConvNd")
def is_convolution(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.conv._ConvNd)


@uses("torch", "_disable_dynamo")
def outside_compiled_code(function: F) -> F:
    """As `torch.compiler.disable`, without its slow import of the compiler."""
    return cast(F, torch._disable_dynamo(function))


@uses("torch._C", "DisableTorchFunction")
def without_torch_function() -> AbstractContextManager[Any]:
    """Hide the ops in this context from every `TorchFunctionMode`."""
    return torch._C.DisableTorchFunction()


@uses("torch._C", "DisableTorchFunctionSubclass")
def without_subclass_dispatch() -> AbstractContextManager[Any]:
    """Hide the ops in this context from the `__torch_function__` of tensor subclasses."""
    return torch._C.DisableTorchFunctionSubclass()


@uses("torch", "_foreach_lerp_")
def forms_of(op: str) -> list[Callable[..., Any]]:
    """Those that exist of an op's method, its function, and its function over lists of tensors."""
    names = (Tensor, op), (torch, op), (torch, f"_foreach_{op}")
    return [form for owner, name in names if callable(form := getattr(owner, name, None))]


@uses("torch._ops", "OpOverloadPacket")
@uses("torch._ops.OpOverload", "_schema")
def aten_schemas(name: str) -> list[Any]:
    """The schema of each overload of an ATen op, and none if no op has this name."""
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    return [getattr(packet, overload)._schema for overload in packet.overloads()]


@uses("torch.utils._pytree", "tree_map_only")
def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, function, nested)


@uses("torch.utils._pytree", "tree_leaves")
def tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(nested) if isinstance(leaf, Tensor)]


@uses("torch.distributed", "_broadcast_coalesced")
def broadcast_coalesced(group: Any, tensors: Sequence[Tensor], bucket_bytes: int) -> None:
    torch.distributed._broadcast_coalesced(group, list(tensors), bucket_bytes, 0)
