"""Let the user's own optimizer step on masters, or on this rank's shards of the parameters.

It keeps its class, its groups and its schedulers. Its state stays under the model's parameters,
and holds this rank's shards. Other tensors stand in the groups only while it steps.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._compat.autograd import local_shard
from lightning_rtx._compat.modules import map_tensors
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.optimizers import can_step_in_pieces
from lightning_rtx._params.partition import Partition, buckets_of, gather_shards
from lightning_rtx._step.gradients import multiply, parameters_of

_PIECES, _LEAST_PIECE = 16, 1 << 17
_SHARD_KEY = "lightning_rtx_shard"
"""In the `state_dict` of a sharded optimizer: the rank and the degree."""


class MasterParameters:
    """Holds the tensors that optimizers really step on, and swaps them in for each step."""

    def __init__(self, world: Communicator, *, keeps_masters: bool) -> None:
        self.keeps_masters = keeps_masters
        """False where an fp32 copy of a low-precision parameter lasts only for its step."""
        self.partition = Partition()
        self.low_precision: set[Tensor] = set()
        """The parameters that are stepped in fp32, and held in a half type."""
        self.values: dict[Tensor, Tensor] = {}
        """This rank's shard of each parameter's fp32 master."""
        self.unadmitted: set[Tensor] = set()
        """The parameters of the run's models that no optimizer has named yet."""
        self._rank = world.rank
        self._tensors: dict[Tensor, Tensor] = {}
        self._half_gradients: dict[Tensor, Tensor] = {}

    def add(self, downcast: Mapping[Tensor, Tensor]) -> None:
        """Take low-precision parameters, with their former values."""
        self.low_precision.update(downcast)
        for parameter, values in downcast.items() if self.keeps_masters else ():
            if parameter.requires_grad:
                self.values[parameter] = values.float()
            elif values.dtype == torch.float32:  # a frozen weight's master is only for checkpoints
                self.values[parameter] = values.cpu()

    def broadcast(self, parameters: Iterable[Tensor], comm: Communicator) -> None:
        """Start all ranks from the first one's masters. DDP broadcasts only the model's weights."""
        for parameter in (p for p in parameters if p in self.values and comm.size > 1):
            master = self.values[parameter].to(comm.comm_device(parameter.device)).contiguous()
            comm.broadcast(master)
            self.values[parameter].copy_(master)

    def transfer(self, original: Tensor, sharded: Tensor) -> None:
        """Hand a parameter's master to the sharded parameter that replaces it."""
        if original in self.low_precision:
            self.low_precision.add(sharded)
        if original in self.values:
            self.load(sharded, self.values.pop(original))

    def admit(self, optimizer: Optimizer) -> None:
        """Keep only this rank's shards of the masters and the state of its new parameters."""
        groups = {p: group for group in optimizer.param_groups for p in group["params"]}
        if not (new := [p for p in groups if p in self.unadmitted]):
            return
        self.partition.admit(new)
        self.unadmitted.difference_update(new)
        for parameter in new:
            if parameter in self.values and not self.partition.splits_tensors:
                self.load(parameter, self.values[parameter])
            if state := self._shard_state(parameter, optimizer.state.pop(parameter, {}), False):
                optimizer.state[parameter] = self._placed(parameter, state, groups[parameter])

    def watch_state(self, optimizer: Optimizer) -> None:
        """Let the optimizer load the state of a run with any sharding and any level."""
        loaded: dict[Tensor, dict[str, Any]] = {}

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            # torch would cast it to the type of the half weights, and move all of it to the card.
            self.admit(optimizer)
            is_shard = self._is_local_shard(saved)
            keys = (key for group in saved["param_groups"] for key in group["params"])
            given = (p for group in optimizer.param_groups for p in group["params"])
            rest = dict(saved["state"])
            loaded.clear()
            for key, parameter in zip(keys, given, strict=False):  # torch compares the lengths
                loaded[parameter] = self._shard_state(parameter, rest.pop(key, {}), is_shard)
            return saved | {"state": rest}

        def put_state(_: Optimizer) -> None:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if state := loaded.pop(parameter, None):
                        optimizer.state[parameter] = self._placed(parameter, state, group)

        def mark(_: Optimizer, saved: dict[str, Any]) -> None:
            if self.partition.degree > 1:
                saved[_SHARD_KEY] = self._rank, self.partition.degree

        optimizer.register_load_state_dict_pre_hook(take_state)
        optimizer.register_load_state_dict_post_hook(put_state)
        optimizer.register_state_dict_post_hook(mark)

    def _is_local_shard(self, saved: Mapping[str, Any]) -> bool:
        degree = self.partition.degree
        if _SHARD_KEY in saved and (degree == 1 or saved[_SHARD_KEY] != (self._rank, degree)):
            raise ConfigError(
                f"This optimizer state is only the shard of rank {saved[_SHARD_KEY][0]}. Save "
                "through the Trainer, Fabric or the prepared optimizer, which gather all of it."
            )
        return _SHARD_KEY in saved

    def _shard_state(
        self, parameter: Tensor, state: Mapping[str, Any], is_shard: bool
    ) -> dict[str, Any]:
        if self.partition.local(parameter, parameter) is None:
            return {}

        def cut(value: Tensor) -> Tensor | None:
            if local_shard(value) is not value:  # made by the optimizer, like the parameter
                return self.partition.local(parameter, value)
            is_full = not is_shard and value.shape == parameter.shape
            return self.partition.shard_of(parameter, value) if is_full else value

        return map_tensors(cut, dict(state))

    def _placed(self, parameter: Tensor, state: dict[str, Any], group: Mapping[str, Any]) -> Any:
        dtype = torch.float32 if parameter in self.low_precision else parameter.dtype
        is_counted_on_card = group.get("fused") or group.get("capturable")

        def place(value: Tensor) -> Tensor:
            return value.to(
                parameter.device, dtype if value.is_floating_point() else None, copy=True
            )

        placed = map_tensors(place, state)
        if isinstance(count := state.get("step"), Tensor):
            placed["step"] = count.to(parameter.device if is_counted_on_card else None, copy=True)
        return placed

    def load(self, parameter: Tensor, full: Tensor) -> None:
        if self.keeps_masters and parameter in self.low_precision:
            self.values.pop(parameter, None)
            if (shard := self.partition.shard_of(parameter, full)) is not None:
                device = parameter.device if parameter.requires_grad else "cpu"
                self.values[parameter] = shard.detach().to(device, torch.float32, copy=True)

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
                fp32 = parameter.grad
                _set_gradient(parameter, None if fp32 is None else half.copy_(fp32))

    def step(self, optimizer: Optimizer, run: Callable[[], Any], multiplier: float) -> Any:
        """Step on the gradients times `multiplier`, a product that fp16 may not be able to hold."""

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
        shards = {
            parameter: local
            for parameter in chosen
            if parameter.grad is not None
            and (local := self.partition.local(parameter, parameter.detach())) is not None
        }
        tensors = {
            parameter: self._master_for(parameter, local, multiplier)
            for parameter, local in shards.items()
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
                if tensor.data_ptr() != shards[parameter].data_ptr():
                    shards[parameter].copy_(tensor.detach())
                if self.keeps_masters and parameter in self.low_precision:
                    self.values[parameter] = tensor.data
                tensor.grad, tensor.data = None, tensor.new_empty(0)

    def _master_for(self, parameter: Tensor, local: Tensor, multiplier: float) -> Tensor:
        if parameter not in self.low_precision and not self.partition.splits_tensors:
            return parameter
        assert parameter.grad is not None
        gradient: Any = self.partition.local(parameter, parameter.grad)
        if parameter in self.low_precision:
            gradient = gradient.to(torch.float32, copy=True).mul_(multiplier)
            local = reconciled(self.values.pop(parameter, None), local)
        if parameter not in self._tensors:  # always the same one, for an optimizer that keys by it
            self._tensors[parameter] = nn.Parameter(local.new_empty(0))
        tensor = self._tensors[parameter]
        tensor.data, tensor.grad = local, gradient
        return tensor


def _pieces(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Split a step, so that few low-precision gradients have an fp32 copy at a time."""
    least = max(sum(parameter.numel() for parameter in parameters) // _PIECES, _LEAST_PIECE)
    return buckets_of(parameters, Tensor.numel, least)


def reconciled(master: Tensor | None, half: Tensor) -> Tensor:
    """Give the master, but the low-precision weight wherever that was edited since the step."""
    if master is None:
        return half.float()
    master = master.to(half.device)
    return torch.where(master.to(half.dtype) == half, master, half)


def full_optimizer_state(optimizer: Optimizer, *, wanted: bool = True) -> dict[str, Any]:
    """Gather the `state_dict` of an unsharded run. A rank where it is not `wanted` only sends."""
    saved = optimizer.state_dict()
    _, degree = saved.pop(_SHARD_KEY, (0, 1))
    if degree == 1:
        return saved
    state, world = dict(saved["state"]), Communicator.of()
    for group, given in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        for key, parameter in zip(group["params"], given["params"], strict=True):
            if (
                joined := gather_shards(world, state.pop(key, None), parameter.shape, degree)
            ) and wanted:
                state[key] = joined
    return saved | {"state": state}


def replace_parameters(optimizer: Optimizer, replaced: Mapping[Tensor, Tensor]) -> None:
    """Point an optimizer that was made before sharding to the model's new parameters."""
    for group in optimizer.param_groups:
        group["params"][:] = [replaced.get(p, p) for p in group["params"]]
    _rekey(optimizer, replaced)


def _set_gradient(parameter: Any, gradient: Tensor | None) -> None:
    parameter.grad = None
    parameter.grad_dtype = parameter.dtype if gradient is None else gradient.dtype
    parameter.grad = gradient


def _rekey(optimizer: Optimizer, keys: Mapping[Tensor, Tensor]) -> None:
    for old, new in keys.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)
