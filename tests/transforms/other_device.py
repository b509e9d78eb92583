"""A device that is not the host, for machines without a card.

Its tensors say that they are on `meta`, and yet have values. As with a card, an operation that
mixes them with host tensors fails, unless it is a copy.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

DEVICE = torch.device("meta")
_aten = torch.ops.aten


class Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), None, values.dtype,
            device=DEVICE,
        )  # fmt: skip
        tensor.held = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("a tensor has outlived its OtherDevice")


class OtherDevice(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        given = [x for x in tree_flatten((args, kwargs))[0] if isinstance(x, torch.Tensor)]
        remote = {id(each.held): each for each in given if type(each) is Remote}
        if remote and op is not _aten.copy_.default:
            assert all(type(x) is Remote or not x.dim() for x in given), f"{op} mixes devices"
        is_remote = type(args[0]) is Remote if op is _aten.copy_.default else bool(remote)
        if kwargs.get("device"):
            is_remote, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
        args, kwargs = tree_map_only(Remote, lambda each: each.held, (args, kwargs))
        result = op(*args, **kwargs)

        def wrapped(values):
            return remote[id(values)] if id(values) in remote else Remote(values)

        return tree_map_only(torch.Tensor, wrapped, result) if is_remote else result
