"""Make `DTensor`s over a Communicator's ranks. Import this module late: torch's is slow to load."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from lightning_rtx._comm.communicator import Communicator


class Mesh:
    """The ranks of a Communicator, as the one-dimensional mesh that a `DTensor` is spread over."""

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        # Without a name of its own, DTensor's caches would take it for an earlier run's mesh.
        names = (f"rtx{comm.group.group_name}",)
        self._mesh = DeviceMesh.from_group(comm.group, device.type, mesh_dim_names=names)

    def from_shard(self, shard: Tensor, shape: Sequence[int], dim: int) -> Tensor:
        """Wrap this rank's shard of a contiguous tensor of `shape` that is split along `dim`."""
        full = torch.empty(shape, device="meta")
        return DTensor.from_local(
            shard, self._mesh, [Shard(dim)], shape=full.shape, stride=full.stride()
        )
