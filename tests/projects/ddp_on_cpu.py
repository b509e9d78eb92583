"""Importing this lets DDP take `device_ids=[cpu]`, which timm's script gives and torch refuses."""

from torch.nn.parallel import DistributedDataParallel

_stock = DistributedDataParallel.__init__


def _without_device_ids(self, module, device_ids=None, **kwargs):
    _stock(self, module, **kwargs)


DistributedDataParallel.__init__ = _without_device_ids
