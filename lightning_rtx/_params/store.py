"""A model's weights as a checkpoint holds them: whole, and the masters where there are any."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._params.masters import MasterParameters, reconciled
from lightning_rtx._params.partition import join
from lightning_rtx._step.gradients import own_part
from lightning_rtx._transforms.amp import retype

if TYPE_CHECKING:
    from lightning_rtx._params.sharding.rows import Dim0Shards, Sharded


class ParameterStore:
    def __init__(self) -> None:
        self.master_params = MasterParameters()
        self.rows: Dim0Shards | None = None
        self.replaced: dict[Tensor, Tensor] = {}
        """The sharded parameter that has taken each original's place."""
        self._halved: list[Tensor] = []

    def add_low_precision(self, before: dict[Tensor, Tensor], level: str, *, in_fp32: bool) -> None:
        self._halved += before
        self.master_params.low_precision.update(before if in_fp32 else ())
        if level == "o2":
            # Those of frozen weights are only for checkpoints.
            masters = {
                p: values.float() if p.requires_grad else values.cpu()
                for p, values in before.items()
                if p.requires_grad or values.dtype == torch.float32
            }
            self.master_params.masters = (self.master_params.masters or {}) | masters

    def share_masters(self, model: nn.Module, comm: Communicator) -> None:
        """All ranks start from the first one's. DDP does that only for the half weights."""
        masters = self.master_params.masters or {}
        for parameter in (p for p in model.parameters() if p in masters):
            master = masters[parameter].to(comm.comm_device(parameter.device)).contiguous()
            dist.broadcast(master, comm.members[0], comm.group)
            masters[parameter].copy_(master)

    def add_shards(self, rows: "Dim0Shards", sharded: "list[Sharded]") -> None:
        self.rows, master_params = rows, self.master_params
        for each in sharded:
            self.replaced[each.original] = each.parameter
            if each.original in master_params.low_precision:
                master_params.low_precision.add(each.parameter)
            if master_params.masters and each.original in master_params.masters:
                master_params.load_master(each.parameter, master_params.masters.pop(each.original))

    def state_dict(self, model: nn.Module) -> dict[str, Any]:
        """With sharding, all ranks call this together."""
        if self.rows is None and self.master_params.masters is None:
            return model.state_dict()
        state = model.state_dict(keep_vars=True)
        tensors = {id(value): value for value in state.values() if isinstance(value, Tensor)}
        unsharded = {
            key: self._full_tensor(tensor) for key, tensor in tensors.items()
        }  # ties stay ties
        state.update({name: unsharded.get(id(value), value) for name, value in state.items()})
        return state

    def _full_tensor(self, tensor: Tensor) -> Tensor:
        master_params, held = self.master_params, self.replaced.get(tensor, tensor)
        is_sharded = self.rows is not None and tensor in self.rows.sharded
        values = self.rows.whole(tensor) if self.rows and is_sharded else tensor.detach()
        if master_params.masters is None or held not in master_params.low_precision:
            return values
        mine = {0: master_params.masters[held]} if held in master_params.masters else None
        parts = join(mine, values.shape, master_params.partition.degree)
        return reconciled(parts[0], values.cpu()) if parts else values

    def watch_loads(self, model: nn.Module) -> Any:
        """Let `load_state_dict` take whole fp32 weights. Gives the hook's handle."""
        return model._register_load_state_dict_pre_hook(_OnLoad(self._take), with_module=True)

    def _take(self, model: nn.Module, state: dict[str, Any], prefix: str) -> None:
        for name, parameter in model.named_parameters(prefix.rstrip("."), remove_duplicate=False):
            sharded = self.rows.sharded.get(parameter) if self.rows else None
            value, shape = state.get(name), sharded.shape if sharded else parameter.shape
            if (
                not isinstance(value, Tensor)
                or own_part(value) is not value
                or value.shape != shape
            ):
                continue  # torch loads it, or says what is wrong
            if value.dtype != parameter.dtype:
                self.master_params.load_master(parameter, value)
            if self.rows and sharded:
                state[name] = self.rows.spread(value.to(parameter.dtype))

    def make_fp32(self) -> None:
        """After a run. With sharding, all ranks call this together."""
        for parameter in self._halved:
            retype(parameter, self._full_tensor(parameter).to(parameter.device, torch.float32))


class _OnLoad:
    def __init__(self, take: Callable[..., None] | None) -> None:
        self._take = take

    def __call__(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        if self._take:
            self._take(model, state, prefix)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (None,)  # a copy of the model is outside the run
