"""Stages 2 and 3 at rest: each parameter is a `DTensor`, of which a rank holds a run of rows."""

from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.hierarchy import row_counts
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.partition import Partition, join, split_dim
from lightning_rtx._step.gradients import own_part
from lightning_rtx._transforms.scopes import Slot


@dataclass(eq=False)
class Sharded:
    name: str
    parameter: nn.Parameter
    original: nn.Parameter
    """It holds NaN and no memory, and is filled again when the run ends."""
    shape: torch.Size
    """The original's. A scalar is held as a vector of one element."""
    slots: list[Slot]
    _seen: tuple[Tensor, torch.UntypedStorage] | None = None

    def refuse_rebinding(self) -> None:
        """Assigning to a `DTensor`'s `data` changes its own storage, and leaves its rows alone."""
        before, rows = self._seen, own_part(self.parameter)
        self._seen = rows, self.parameter.untyped_storage()
        if before and before[0] is rows and before[1]._cdata != self._seen[1]._cdata:
            raise ConfigError(
                f"'{self.name}.data' was assigned to, which a sharded parameter ignores. Edit it "
                "in place, as with data.copy_, or use sharding.stage 1."
            )

    def refuse_original(self, _: Tensor) -> None:
        raise ConfigError(
            f"The loss uses '{self.name}' through a reference from before it was sharded. Read it "
            "from its module, or use sharding.stage 1."
        )

    @property
    def rows(self) -> int:
        return self.shape[split_dim(self.shape)] if self.shape else 1


class Dim0Shards(Partition):
    splits_tensors = True

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        self.degree, self.device, self._rank = comm.size, device, comm.rank
        # Without a name of its own, DTensor's caches would take it for an earlier run's mesh.
        names = (f"rtx{comm.group.group_name}",)
        self._mesh = DeviceMesh.from_group(comm.group, device.type, mesh_dim_names=names)
        self._hooks = ExitStack()
        self.sharded: dict[Tensor, Sharded] = {}

    def shard(self, model: nn.Module) -> list[Sharded]:
        """Rank 0's values are taken. Only one whole parameter at a time is on the card."""
        slots: dict[nn.Parameter, list[Slot]] = {}
        for prefix, module in model.named_modules():
            for name, parameter in module._parameters.items():
                if parameter is not None:
                    _check(module, f"{prefix}.{name}".lstrip("."), parameter)
                    slots.setdefault(parameter, []).append((module._parameters, name))
        made, names = [], {parameter: name for name, parameter in model.named_parameters()}
        for original, places in slots.items():
            whole = original.detach().to(self.device).contiguous()
            dist.broadcast(whole, 0)
            parameter = nn.Parameter(self.spread(whole), original.requires_grad)
            made.append(Sharded(names[original], parameter, original, original.shape, places))
            self.sharded[parameter] = made[-1]
            original.grad, original.data = None, whole.new_full((), torch.nan).expand(whole.shape)
            if original.requires_grad:
                self._hooks.enter_context(original.register_hook(made[-1].refuse_original))
            for owner, name in places:
                owner[name] = parameter
        return made

    def unshard(self) -> None:
        """Make the model whole again, on the CPU. All ranks call this together."""
        self._hooks.close()
        for each in self.sharded.values():
            each.original.data = self.whole(each.parameter)
            each.original.requires_grad_(each.parameter.requires_grad)
            each.parameter.grad = None
            own_part(each.parameter).data = torch.empty(0, dtype=each.parameter.dtype)
            for owner, name in each.slots:
                owner[name] = each.original

    def whole(self, parameter: Tensor) -> Tensor:
        own, shape = self.own(parameter, parameter), self.sharded[parameter].shape
        parts = join(None if own is None else {0: own}, shape, self.degree)
        return parts[0] if parts else torch.empty(shape, dtype=parameter.dtype)

    def runs(self, whole: Tensor) -> tuple[Tensor, ...]:
        """Each rank's rows, as views."""
        whole, dim = torch.atleast_1d(whole), split_dim(whole.shape)
        return whole.split(row_counts(whole.shape[dim], self.degree), dim)

    def spread(self, whole: Tensor) -> Tensor:
        """A copy of this rank's rows."""
        own = self.runs(whole)[self._rank].to(self.device, copy=True).contiguous()
        like = torch.empty(whole.shape or (1,), device="meta")
        placement = Shard(split_dim(whole.shape))
        return DTensor.from_local(
            own, self._mesh, [placement], shape=like.shape, stride=like.stride()
        )

    def cut(self, parameter: Tensor, whole: Tensor) -> Tensor | None:
        if parameter not in self.sharded:
            return whole
        return self.own(parameter, self.runs(whole)[self._rank])

    def own(self, parameter: Tensor, held: Tensor) -> Tensor | None:
        if parameter not in self.sharded:
            return held
        part = own_part(held).detach()
        return (
            None if not part.numel() else part if self.sharded[parameter].shape else part.view(())
        )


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
