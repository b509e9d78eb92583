"""Let the user's own optimizer step on masters, or on this rank's parts of the parameters.

It keeps its class, its groups and its schedulers. Its state stays under the model's parameters,
and holds this rank's parts. Other tensors stand in the groups only while it steps.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from lightning_rtx._errors import ConfigError
from lightning_rtx._params.optimizers import can_step_in_pieces
from lightning_rtx._params.partition import Partition, fused, join
from lightning_rtx._step.gradients import multiply, own_part, parameters_of

_PIECES, _LEAST_PIECE = 16, 1 << 17
_PART_OF = "lightning_rtx_shard"
"""In the `state_dict` of a sharded optimizer: the rank and the degree."""


class MasterParameters:
    def __init__(self) -> None:
        self.partition = Partition()
        self.low_precision: set[Tensor] = set()
        """The parameters that are stepped in fp32, and held in half."""
        self.masters: dict[Tensor, Tensor] | None = None
        """This rank's parts. None where the level has none."""
        self._tensors: dict[Tensor, Tensor] = {}
        self._half_gradients: dict[Tensor, Tensor] = {}
        self.newcomers: set[Tensor] = set()
        """The parameters of the run's models that no optimizer has named yet."""

    def admit(self, optimizer: Optimizer) -> None:
        """Cut down the masters and the state of parameters that are new here."""
        groups = {p: group for group in optimizer.param_groups for p in group["params"]}
        if not (new := [p for p in groups if p in self.newcomers]):
            return
        self.partition.admit(new)
        self.newcomers.difference_update(new)
        for parameter in new:
            if self.masters and parameter in self.masters and not self.partition.splits_tensors:
                self.load_master(parameter, self.masters[parameter])
            if state := self._part_of(parameter, optimizer.state.pop(parameter, {}), False):
                optimizer.state[parameter] = self._placed(parameter, state, groups[parameter])

    def replace(self, optimizer: Optimizer, parameters: Mapping[Tensor, Tensor]) -> None:
        """For an optimizer that was made before the model got these new parameters."""
        for group in optimizer.param_groups:
            group["params"][:] = [parameters.get(p, p) for p in group["params"]]
        _rekey(optimizer, parameters)

    def watch_state(self, optimizer: Optimizer) -> None:
        """From now on it loads the state of a run with any sharding and level."""
        loaded: dict[Tensor, dict[str, Any]] = {}

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            # torch would cast it to the type of the half weights, and move all of it to the card.
            self.admit(optimizer)
            is_part = self._is_own_part(saved)
            keys = (key for group in saved["param_groups"] for key in group["params"])
            given = (p for group in optimizer.param_groups for p in group["params"])
            rest = dict(saved["state"])
            loaded.clear()
            for key, parameter in zip(keys, given, strict=False):  # torch compares the lengths
                loaded[parameter] = self._part_of(parameter, rest.pop(key, {}), is_part)
            return saved | {"state": rest}

        def put_state(_: Optimizer) -> None:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if state := loaded.pop(parameter, None):
                        optimizer.state[parameter] = self._placed(parameter, state, group)

        def mark(_: Optimizer, saved: dict[str, Any]) -> None:
            if self.partition.degree > 1:
                saved[_PART_OF] = dist.get_rank(), self.partition.degree

        optimizer.register_load_state_dict_pre_hook(take_state)
        optimizer.register_load_state_dict_post_hook(put_state)
        optimizer.register_state_dict_post_hook(mark)

    def _is_own_part(self, saved: Mapping[str, Any]) -> bool:
        degree = self.partition.degree
        if _PART_OF in saved and (degree == 1 or saved[_PART_OF] != (dist.get_rank(), degree)):
            raise ConfigError(
                f"This optimizer state is only the shard of rank {saved[_PART_OF][0]}. Save "
                "through the Trainer, Fabric or the prepared optimizer, which gather all of it."
            )
        return _PART_OF in saved

    def _part_of(
        self, parameter: Tensor, state: Mapping[str, Any], is_part: bool
    ) -> dict[str, Any]:
        if self.partition.own(parameter, parameter) is None:
            return {}

        def cut(value: Tensor) -> Tensor | None:
            if own_part(value) is not value:  # made by the optimizer, like the parameter
                return self.partition.own(parameter, value)
            is_whole = not is_part and value.shape == parameter.shape
            return self.partition.cut(parameter, value) if is_whole else value

        return tree_map_only(Tensor, cut, dict(state))

    def _placed(self, parameter: Tensor, state: dict[str, Any], group: Mapping[str, Any]) -> Any:
        dtype = torch.float32 if parameter in self.low_precision else parameter.dtype
        is_counted_on_card = group.get("fused") or group.get("capturable")

        def place(value: Tensor) -> Tensor:
            return value.to(
                parameter.device, dtype if value.is_floating_point() else None, copy=True
            )

        placed = tree_map_only(Tensor, place, state)
        if isinstance(count := state.get("step"), Tensor):
            placed["step"] = count.to(parameter.device if is_counted_on_card else None, copy=True)
        return placed

    def load_master(self, parameter: Tensor, whole: Tensor) -> None:
        if self.masters is not None and parameter in self.low_precision:
            self.masters.pop(parameter, None)
            if (part := self.partition.cut(parameter, whole)) is not None:
                device = parameter.device if parameter.requires_grad else "cpu"
                self.masters[parameter] = part.detach().to(device, torch.float32, copy=True)

    def upcast(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters if self.low_precision else ():
            half = parameter.grad
            if parameter in self.low_precision and half is not None and half.dtype != torch.float32:
                self._half_gradients[parameter] = half  # which may be a view of DDP's bucket
                _set_gradient(parameter, half.float())

    @torch.no_grad()
    def downcast(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters if self._half_gradients else ():
            if (half := self._half_gradients.pop(parameter, None)) is not None:
                wide = parameter.grad
                _set_gradient(parameter, None if wide is None else half.copy_(wide))

    def step(self, optimizer: Optimizer, run: Callable[[], Any], multiplier: float) -> Any:
        """The gradients are still to be multiplied by `multiplier`, which fp16 could not hold."""

        def run_on(chosen: Sequence[Tensor]) -> Any:
            result = None
            for piece in _pieces(chosen) if is_pieced else [chosen]:
                with self._swapped_in(optimizer, piece, multiplier):
                    result = run()
            return result

        self.admit(optimizer)
        parameters = parameters_of(optimizer)
        is_pieced = bool(self.low_precision) and can_step_in_pieces(optimizer)
        multiply([p for p in parameters if p not in self.low_precision], multiplier)
        result = self.partition.step(parameters, run_on)
        multiply([p for p in parameters if p in self.low_precision], multiplier)
        return result

    @contextlib.contextmanager
    def _swapped_in(
        self, optimizer: Optimizer, chosen: Sequence[Tensor], multiplier: float
    ) -> Iterator[None]:
        parts = {
            parameter: own
            for parameter in chosen
            if parameter.grad is not None
            and (own := self.partition.own(parameter, parameter.detach())) is not None
        }
        tensors = {
            parameter: self._master_for(parameter, own, multiplier)
            for parameter, own in parts.items()
        }
        lists = [list(group["params"]) for group in optimizer.param_groups]
        for group, given in zip(optimizer.param_groups, lists, strict=True):
            group["params"][:] = [tensors[p] for p in given if p in tensors]
        _rekey(optimizer, tensors)
        try:
            yield
        finally:
            _rekey(optimizer, {tensor: parameter for parameter, tensor in tensors.items()})
            for group, given in zip(optimizer.param_groups, lists, strict=True):
                group["params"][:] = given
        for parameter, tensor in tensors.items():
            if tensor is not parameter:
                if tensor.data_ptr() != parts[parameter].data_ptr():
                    parts[parameter].copy_(tensor.detach())
                if self.masters is not None and parameter in self.low_precision:
                    self.masters[parameter] = tensor.data
                tensor.grad, tensor.data = None, tensor.new_empty(0)

    def _master_for(self, parameter: Tensor, own: Tensor, multiplier: float) -> Tensor:
        if parameter not in self.low_precision and not self.partition.splits_tensors:
            return parameter
        assert parameter.grad is not None
        gradient: Any = self.partition.own(parameter, parameter.grad)
        if parameter in self.low_precision:
            gradient = gradient.to(torch.float32, copy=True).mul_(multiplier)
            own = reconciled(self.masters.pop(parameter, None) if self.masters else None, own)
        if parameter not in self._tensors:  # always the same one, for an optimizer that keys by it
            self._tensors[parameter] = nn.Parameter(own.new_empty(0))
        tensor = self._tensors[parameter]
        tensor.data, tensor.grad = own, gradient
        return tensor


def _pieces(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """So that only a small part of the half gradients has an fp32 copy at a time."""
    least = max(sum(parameter.numel() for parameter in parameters) // _PIECES, _LEAST_PIECE)
    return fused(parameters, Tensor.numel, least)


def reconciled(master: Tensor | None, half: Tensor) -> Tensor:
    """The master, except where somebody has edited the half weight since the last step."""
    if master is None:
        return half.float()
    master = master.to(half.device)
    return torch.where(master.to(half.dtype) == half, master, half)


def full_optimizer_state(optimizer: Optimizer, *, wanted: bool = True) -> dict[str, Any]:
    """As the `state_dict` of an unsharded run. A rank on which it is not `wanted` only helps."""
    saved = optimizer.state_dict()
    _, degree = saved.pop(_PART_OF, (0, 1))
    if degree == 1:
        return saved
    state = dict(saved["state"])
    for group, given in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        for key, parameter in zip(group["params"], given["params"], strict=True):
            if (joined := join(state.pop(key, None), parameter.shape, degree)) and wanted:
                state[key] = joined
    return saved | {"state": state}


def _set_gradient(parameter: Any, gradient: Tensor | None) -> None:
    parameter.grad = None
    parameter.grad_dtype = parameter.dtype if gradient is None else gradient.dtype
    parameter.grad = gradient


def _rekey(optimizer: Optimizer, keys: Mapping[Tensor, Tensor]) -> None:
    for old, new in keys.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)
