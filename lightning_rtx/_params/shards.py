"""Stages 2 and 3 at rest: each parameter is a `DTensor`, of which a rank holds some rows."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor, nn

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.dtensor import Mesh
from lightning_rtx._comm.hierarchy import row_counts
from lightning_rtx._compat.autograd import local_shard
from lightning_rtx._compat.modules import is_same_storage, parameter_dict
from lightning_rtx._errors import ConfigError
from lightning_rtx._modules import Slot
from lightning_rtx._params.partition import Partition, gather_shards, split_dim


@dataclass(eq=False)
class ShardedParam:
    """One sharded parameter, with the original that it replaces and the slots that hold it."""

    name: str
    parameter: nn.Parameter
    original: nn.Parameter
    """The user's parameter. It holds NaN and no memory, and is filled again when the run ends."""
    shape: torch.Size
    """The original's shape. A scalar is sharded as a vector of one element."""
    slots: list[Slot]
    _seen: tuple[Tensor, torch.UntypedStorage] | None = None

    def check_not_rebound(self) -> None:
        """Raise if `data` was assigned to, which leaves a `DTensor`'s shard as it was."""
        before, shard = self._seen, local_shard(self.parameter)
        self._seen = shard, self.parameter.untyped_storage()
        if before and before[0] is shard and not is_same_storage(before[1], self._seen[1]):
            raise ConfigError(
                f"'{self.name}.data' was assigned to, which a sharded parameter ignores. Edit it "
                "in place, as with data.copy_, or use sharding.stage 1."
            )

    def on_original_gradient(self, _: Tensor) -> NoReturn:
        raise ConfigError(
            f"The loss uses '{self.name}' through a reference from before it was sharded. Read it "
            "from its module, or use sharding.stage 1."
        )

    @property
    def row_count(self) -> int:
        return self.shape[split_dim(self.shape)] if self.shape else 1


class Dim0Shards(Partition):
    """Splits every parameter by rows among the ranks of `group`, and puts it together again."""

    splits_tensors = True

    def __init__(self, world: Communicator, group: Communicator, device: torch.device) -> None:
        self.degree, self.device = group.size, device
        self.params: dict[Tensor, ShardedParam] = {}
        self._world, self._rank, self._mesh = world, group.rank, Mesh(group, device)
        self._hooks = ExitStack()

    def shard(self, model: nn.Module) -> list[ShardedParam]:
        """Shard rank 0's values. Only one full parameter at a time is on the card."""
        slots: dict[nn.Parameter, list[Slot]] = {}
        for prefix, module in model.named_modules():
            for name, parameter in parameter_dict(module).items():
                if parameter is not None:
                    _check(module, f"{prefix}.{name}".lstrip("."), parameter)
                    slots.setdefault(parameter, []).append((parameter_dict(module), name))
        made, names = [], {parameter: name for name, parameter in model.named_parameters()}
        for original, places in slots.items():
            full = original.detach().to(self.device).contiguous()
            self._world.broadcast(full)
            parameter = nn.Parameter(self.to_dtensor(full), original.requires_grad)
            made.append(ShardedParam(names[original], parameter, original, original.shape, places))
            self.params[parameter] = made[-1]
            original.grad, original.data = None, full.new_full((), torch.nan).expand(full.shape)
            if original.requires_grad:
                self._hooks.enter_context(original.register_hook(made[-1].on_original_gradient))
            for owner, name in places:
                owner[name] = parameter
        return made

    def unshard(self) -> None:
        """Give the model its original parameters, on the CPU. All ranks call this together."""
        self._hooks.close()
        for each in self.params.values():
            each.original.data = self.full_tensor(each.parameter)
            each.original.requires_grad_(each.parameter.requires_grad)
            each.parameter.grad = None
            local_shard(each.parameter).data = torch.empty(0, dtype=each.parameter.dtype)
            for owner, name in each.slots:
                owner[name] = each.original

    def full_tensor(self, parameter: Tensor) -> Tensor:
        """Gather a sharded parameter on the CPU. All ranks call this together."""
        mine, shape = self.local(parameter, parameter), self.params[parameter].shape
        found = gather_shards(self._world, None if mine is None else {0: mine}, shape, self.degree)
        return found[0] if found else torch.empty(shape, dtype=parameter.dtype)

    def split(self, full: Tensor) -> tuple[Tensor, ...]:
        """Every rank's shard of a full tensor, as views."""
        full, dim = torch.atleast_1d(full), split_dim(full.shape)
        return full.split(row_counts(full.shape[dim], self.degree), dim)

    def view_of(self, full: Tensor) -> Tensor:
        """This rank's shard of a full tensor, as a view that may be empty."""
        return self.split(full)[self._rank]

    def to_dtensor(self, full: Tensor) -> Tensor:
        """A `DTensor` that holds a copy of this rank's shard."""
        shard = self.view_of(full).to(self.device, copy=True).contiguous()
        return self._mesh.from_shard(shard, full.shape or (1,), split_dim(full.shape))

    def shard_of(self, parameter: Tensor, full: Tensor) -> Tensor | None:
        return self.local(parameter, self.view_of(full)) if parameter in self.params else full

    def local(self, parameter: Tensor, held: Tensor) -> Tensor | None:
        if parameter not in self.params:
            return held
        if not (shard := local_shard(held).detach()).numel():
            return None
        return shard if self.params[parameter].shape else shard.view(())


def _check(module: nn.Module, name: str, parameter: Tensor) -> None:
    faults = {
        "has sparse gradients": isinstance(module, nn.Embedding | nn.EmbeddingBag)
        and module.sparse,
        "is edited in forward, for its max_norm": isinstance(module, nn.Embedding | nn.EmbeddingBag)
        and module.max_norm,
        f"is of type {type(parameter).__name__}": type(parameter) is not nn.Parameter,
        f"is of {parameter.dtype}": not parameter.is_floating_point(),
        "has no values yet": parameter.is_meta,
    }
    for fault, applies in faults.items():
        if applies:
            raise ConfigError(
                f"sharding.stage 2 and 3 cannot cut the parameter '{name}', which {fault}. Use "
                "stage 1, which keeps parameters whole."
            )
