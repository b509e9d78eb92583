"""Count the tensors that this process holds."""

import gc

import torch

from lightning_rtx._compat.autograd import local_shard


def storages(tensors):
    """The size of each distinct storage. A sharded tensor counts by its rows."""
    local = map(local_shard, tensors)
    found = (each.untyped_storage() for each in local if each.layout == torch.strided)
    return {each.data_ptr(): each.nbytes() for each in found if each.device.type != "meta"}


def tensor_bytes():
    kinds = (torch.Tensor, torch.nn.Parameter)
    tensors = [each for each in gc.get_objects() if type(each) in kinds]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    return sum(storages(tensors).values())
