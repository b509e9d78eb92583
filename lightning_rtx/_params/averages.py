"""Moving averages of low-precision weights, such as an EMA teacher, keep their small updates.

Such a weight must stay in its half type, since `lerp_` and `AveragedModel` refuse to mix types. So
it becomes a tensor subclass that does the script's arithmetic on an fp32 master.
"""

import copy
from collections.abc import Callable, Container, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rtx._compat.hooks import NO_OP, RunHook
from lightning_rtx._compat.modules import (
    forms_of,
    map_tensors,
    outside_compiled_code,
    tensors_in,
    without_subclass_dispatch,
)
from lightning_rtx._params.masters import reconciled
from lightning_rtx._params.modules import HALF_TYPES

_ARITHMETIC = ("add", "sub", "mul", "div", "lerp", "__rsub__", "float")
_IN_PLACE = ("add_", "sub_", "mul_", "div_", "lerp_", "copy_")
_DATA: Any = Tensor.data
_NAMES = {form: op for op in (*_ARITHMETIC, *_IN_PLACE, "detach") for form in forms_of(op)}
_NAMES |= {_DATA.__get__: "detach", _DATA.__set__: "set_data"}


@dataclass
class _Master:
    """The fp32 values that a weight shares with its aliases. They are never edited in place.

    They count wherever they round to the weight, so any other edit of the weight overrules them.
    """

    values: Tensor | None


class _Mastered(Tensor):
    """A half tensor with a master: an alias of an average, or a term of its update."""

    master: _Master

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _NAMES.get(func, ""), kwargs or {}
        with without_subclass_dispatch():
            if name in _IN_PLACE or (name in _ARITHMETIC and _is_update([*args, *kwargs.values()])):
                return _compute_in_fp32(func, name, args, kwargs)
            if name == "detach":
                return _with_master(func(*args, **kwargs), args[0].master)
            if name == "set_data" and isinstance(args[0], _Mastered):
                old, new = args
                if isinstance(new, _Mastered):
                    old.master = _Master(new.master.values)
                elif (old.shape, old.dtype) != (new.shape, new.dtype):
                    old.master = _Master(None)
            return func(*args, **kwargs)

    def _plain(self) -> Tensor:
        with without_subclass_dispatch():
            values = self.detach()
        plain = nn.Parameter(values, False) if isinstance(self, nn.Parameter) else values
        vars(plain).update({key: value for key, value in vars(self).items() if key != "master"})
        return plain.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin: Any = copy.deepcopy(self._plain())
        twin.__class__, twin.master = type(self), _Master(self.master.values)
        return twin


class Average(_Mastered, nn.Parameter):
    """A low-precision parameter that no optimizer steps, and that the script may update."""


def add_master(parameter: Any, values: Tensor | None) -> None:
    """Turn a parameter into an `Average`, in place. A master takes no card memory until used."""
    parameter.__class__, parameter.master = Average, _Master(values)


def remove_master(parameter: Any) -> Tensor | None:
    """Undo `add_master`, and give the master, which may be outdated."""
    parameter.__class__ = nn.Parameter
    return vars(parameter).pop("master").values


def watch_copies(model: nn.Module, downcast: Container[Tensor]) -> ExitStack:
    """Make each deep copy of these parameters an `Average`, until the result is closed."""
    undo = ExitStack()
    for module in model.modules():
        if own := [id(p) for p in module.parameters(recurse=False) if p in downcast]:
            undo.enter_context(module.register_load_state_dict_post_hook(_OnCopy(own)))
    return undo


class _OnCopy(RunHook):
    """Acts when its module is deep-copied, after the parameters. As a hook, it does nothing."""

    def __init__(self, ids: list[int]) -> None:
        super().__init__(NO_OP)
        self._ids = ids

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        for twin in map(memo.get, self._ids):
            if type(twin) is nn.Parameter:
                add_master(twin, None)
        return NO_OP


def _is_update(operands: Iterable[Any]) -> bool:
    """Tell an update from a forward, whose ops take an activation or run under autocast."""
    shapes = []
    for each in operands:
        if isinstance(each, Average) and torch.is_autocast_enabled(each.device.type):
            return False
        if isinstance(each, _Mastered) or (isinstance(each, Tensor) and each.dim()):
            shapes.append(each.shape)
    return all(shape == shapes[0] for shape in shapes)


@outside_compiled_code
def _with_master(half: Tensor, master: _Master) -> Tensor:
    result = half.as_subclass(_Mastered)
    result.master = master
    return result


def _upcast(tensor: Tensor) -> Tensor:
    if tensor.dtype not in HALF_TYPES:
        return tensor
    master = tensor.master if isinstance(tensor, _Mastered) else None
    if master is None or master.values is None:
        return tensor.float()
    master.values = master.values.to(tensor.device)
    return reconciled(master.values, tensor)


@outside_compiled_code
def _compute_in_fp32(func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    given = tensors_in((args, kwargs))
    if name == "copy_" and len(given) == 2 and not isinstance(given[1], _Mastered):
        # This may be a load of weights that never change, whose masters must stay off the card.
        target: Any = given[0]
        if given[1].dtype not in HALF_TYPES and target.dtype in HALF_TYPES:
            device = "cpu" if target.master.values is None else target.master.values.device
            values = given[1].detach().to(device, torch.float32, copy=True)
            target.master.values = values.expand_as(target)
        return func(*args, **kwargs)
    fp32_args, fp32_kwargs = map_tensors(_upcast, (args, kwargs))
    result = func(*fp32_args, **fp32_kwargs)
    if name in _IN_PLACE or kwargs.get("out") is not None:
        targets = kwargs.get("out", args[0])
        for target, values in zip(tensors_in(targets), tensors_in(result), strict=True):
            if target is not values:
                target.copy_(values)
                if isinstance(target, _Mastered):
                    target.master.values = values.detach()
        return targets
    dtypes = [t.dtype for t in given if t.is_floating_point() and (t.dim() or t.itemsize == 2)]
    if name == "float" or len(set(dtypes)) != 1 or dtypes[0] not in HALF_TYPES:
        return result
    return map_tensors(lambda t: _with_master(t.to(dtypes[0]), _Master(t.detach())), result)
