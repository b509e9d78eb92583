"""The names of torch's ops, as the white and black lists give them."""

import functools
from collections.abc import Iterable

import torch
from torch.nn import functional

from lightning_rtx._config import near_names
from lightning_rtx._errors import ConfigError

_SPELLINGS = {  # under which torch reports one op
    **{"__rmatmul__": "matmul", "__matmul__": "matmul", "__rsub__": "sub", "subtract": "sub"},
    **{"__rdiv__": "div", "__rtruediv__": "div", "true_divide": "div", "divide": "div"},
    **{"__pow__": "pow", "__rpow__": "pow", "multiply": "mul", "concat": "cat"},
}
_OTHER_NAMES = {  # PaddlePaddle's, and the one that a profiler shows for a linear layer
    "matmul_v2": ("matmul", "linear"),
    "addmm": ("addmm", "linear"),
    "depthwise_conv2d": ("conv2d",),
    "conv2d_transpose": ("conv_transpose2d",),
    "lookup_table": ("embedding",),
    "lookup_table_v2": ("embedding",),
    "softmax_with_cross_entropy": ("cross_entropy",),
    "c_softmax_with_cross_entropy": ("cross_entropy",),
    "sigmoid_cross_entropy_with_logits": ("binary_cross_entropy_with_logits",),
}


@functools.cache
def op_of(name: str) -> str | None:
    """The op that a function of this name computes. None for a view, an edit or a question."""
    name = _SPELLINGS.get(name, name)
    if name.startswith("_") or name.endswith("_") or name in ("type_as", "item"):
        return None
    if callable(vars(functional).get(name)) and name.islower():
        return name
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return None
    results = [
        result
        for overload in packet.overloads()
        if not any(each.is_out for each in getattr(packet, overload)._schema.arguments)
        for result in getattr(packet, overload)._schema.returns
        if "Tensor" in str(result.type)
    ]
    return name if results and not any(result.alias_info for result in results) else None


def ops_in(setting: str, names: Iterable[str]) -> frozenset[str]:
    found = set()
    for given in names:
        name = given.strip().lower().replace("::", ".").rpartition(".")[2]
        name = name.removeprefix("elementwise_").removeprefix("reduce_")
        for each in _OTHER_NAMES.get(name, (name,)):
            if (op := op_of(each)) is None:
                known = [k for k in near_names(name, {*vars(functional), *vars(torch)}) if op_of(k)]
                raise ConfigError(
                    f"{setting} has '{given}', which is no op of torch that computes a new tensor. "
                    f"Give a function's name, such as {', '.join(known) or 'linear or softmax'}."
                )
            found.add(op)
    return frozenset(found)
