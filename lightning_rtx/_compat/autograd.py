"""The private names of torch's autograd, tensors and optimizers that a step needs."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module

from lightning_rtx._compat import uses
from lightning_rtx._compat.hooks import RunHook


@uses("torch._C", "_current_graph_task_id")
def backward_id() -> int:
    """A number for the run of autograd that is under way, or -1 outside of backward."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return backward_id() != -1


@uses("torch.autograd.Variable", "_execution_engine")
def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@uses("torch.autograd", "_profiler_enabled")
def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


@uses("torch._C", "_DisableAutocast")
def without_autocast() -> AbstractContextManager[Any]:
    """Turn autocast off for every device type."""
    return torch._C._DisableAutocast()


@uses("torch.Tensor", "_version")
def version_of(tensor: Tensor) -> int:
    """A count of the in-place edits of a tensor, other than those through its `data`."""
    return tensor._version


@uses("torch.Tensor", "_version")
def versions_of(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(operator.attrgetter("_version"), tensors))


@uses("torch.Tensor", "_base")
def base_of(tensor: Tensor) -> Any:
    """The tensor of which this one is a view, or None."""
    return tensor._base


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's rows of one of our sharded tensors or of a `DTensor`, or any other tensor itself.

    It is not declared with `uses`, since the module of `DTensor` is slow to import.
    """
    return getattr(tensor, "_local_tensor", tensor)


def is_dense(tensor: Tensor) -> bool:
    """Whether its values lie in memory as those of an ordinary tensor do."""
    is_special = torch.nn.parameter.is_lazy(tensor) or has_own_dispatch(tensor)
    return not (
        is_special or tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized
    )


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether it is of a subclass that implements torch's ops itself."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


@uses("torch._C", "_DisableTorchDispatch")
def without_dispatch() -> AbstractContextManager[Any]:
    """Hide the ops in this context from every `__torch_dispatch__`."""
    return torch._C._DisableTorchDispatch()


@uses("torch.ops.aten", "_to_copy")
def cast_op() -> Any:
    """The ATen op behind each `Tensor.to` that copies."""
    return torch.ops.aten._to_copy.default


@uses("torch.Tensor", "_make_subclass")
def as_class(values: Tensor, kind: type[Tensor], requires_grad: bool) -> Tensor:
    """Return an alias of a plain tensor that is of this class, without calling the class."""
    return Tensor._make_subclass(kind, values, requires_grad)


@uses("torch.Tensor", "_use_count")
def is_in_a_graph(tensor: Tensor) -> bool:
    """Whether anything holds it but its Python object, such as autograd or DDP's reducer."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


@uses("torch._ops.OpOverload", "_schema")
def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that an ATen op edits. BatchNorm's kernels do not declare their statistics."""
    found: list[Tensor] = []
    for index, name in _written_places(op):
        given: Any = args[index] if index < len(args) else kwargs.get(name)
        found += given if isinstance(given, list | tuple) else [given]
    return found


@uses("torch._ops.OpOverload", "_schema")
def argument_of(op: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The value that a call gives an op's argument, or None if it gives none."""
    names = (each.name for each in op._schema.arguments)
    return (dict(zip(names, args, strict=False)) | dict(kwargs)).get(name)


@functools.cache
def _written_places(op: Any) -> list[tuple[int, str]]:
    return [
        (index, each.name)
        for index, each in enumerate(op._schema.arguments)
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
    ]


@uses("torch.Tensor", "_values")
def sparse_values(tensor: Tensor) -> Tensor:
    """The values of a sparse tensor, coalesced or not, as a view that may be edited."""
    return tensor._values()


@uses("torch", "_foreach_add_", "_foreach_clamp_max_", "_foreach_clamp_min_", "_foreach_copy_")
@uses("torch", "_foreach_mul_", "_foreach_norm", "_foreach_zero_")
def foreach(op: str, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    """Apply an op such as `mul_` to many tensors, in a few kernel launches."""
    return getattr(torch, f"_foreach_{op}")(tensors, *args, **kwargs)


@uses("torch.optim.Optimizer", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
@uses("torch.optim.optimizer", "_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
def step_hooks(optimizer: Optimizer) -> list[dict[int, Any]]:
    """The dictionaries of the hooks that run before and after the optimizer's step."""
    return [
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        optimizer_module._global_optimizer_pre_hooks,
        optimizer_module._global_optimizer_post_hooks,
    ]


@uses("torch.optim.Optimizer", "_optimizer_step_pre_hooks")
@uses("torch.optim.optimizer", "_global_optimizer_pre_hooks")
def has_pre_step_hooks(optimizer: Optimizer) -> bool:
    """An optimizer that has not called torch's `__init__` runs none."""
    own = vars(optimizer).get("_optimizer_step_pre_hooks")
    return own is not None and bool(own or optimizer_module._global_optimizer_pre_hooks)


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether the user has any."""
    hooks = (hook for table in step_hooks(optimizer) for hook in table.values())
    return not all(isinstance(hook, RunHook) for hook in hooks)


@uses("torch.Tensor", "_post_accumulate_grad_hooks")
def has_post_accumulate_hooks(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def replace_meta(parameter: Tensor, values: Tensor) -> None:
    """Give a parameter on the meta device real values, which an assignment to `data` cannot."""
    swap_contents(parameter, values.detach().requires_grad_(parameter.requires_grad))


@uses("torch._C", "_swap_tensor_impl")
@uses("torch.Tensor", "_backward_hooks", "_post_accumulate_grad_hooks")
def swap_contents(parameter: Tensor, other: Tensor) -> None:
    """Exchange two tensors behind their Python objects. The parameter keeps its hooks."""
    hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(parameter, other)
    if hooks[0]:
        parameter._backward_hooks = hooks[0]
    if hooks[1]:
        parameter._post_accumulate_grad_hooks = hooks[1]


def optimizers_in_backward(parameter: Tensor) -> Sequence[Optimizer]:
    """Those that torch's `_apply_optimizer_in_backward` has stuck onto the parameter."""
    return getattr(parameter, "_in_backward_optimizers", ())


@uses("torch.amp.GradScaler", "_device", "_init_scale", "_growth_factor", "_backoff_factor")
@uses("torch.amp.GradScaler", "_growth_interval")
def grad_scaler_arguments(scaler: torch.amp.GradScaler) -> dict[str, Any]:
    """What the scaler was constructed with. A disabled one keeps only its device."""
    names = ("init_scale", "growth_factor", "backoff_factor", "growth_interval")
    kept = ("device", *names) if scaler.is_enabled() else ("device",)
    return {name: getattr(scaler, f"_{name}") for name in kept}
