"""Take each collective on card tensors from the dispatcher, and give it to its group's backend."""

import functools
import warnings

import torch

from simcard import nccl
from simcard.calls import PUBLIC_NAMES, Call

_c10d = torch.library.Library("c10d", "IMPL")


def _dispatch(op_name, *values):
    call = Call(op_name, values)
    if others := {tensor.device for tensor in call.tensors} - {call.card}:
        raise ValueError(f"{call.name} got tensors on {call.card} and on {others.pop()}.")
    with torch.cuda.device(call.card):
        if call.group._get_backend_name() == "gloo":
            return call.result(_over_gloo(call))
        return call.result(nccl.backend_of(call.group).run(call))


def _over_gloo(call):
    """gloo copies a card's tensors through the host, behind all that the stream has queued."""
    if call.is_point_to_point:
        raise RuntimeError(
            f"simcard: gloo's {call.name} takes a card's address for the host's, and so aborts "
            "the process."
        )
    stream = torch.cuda.Stream(priority=-1)
    stream.wait_stream(torch.cuda.current_stream())
    stream.synchronize()
    call.start_on_host(call.group).wait()
    with torch.cuda.stream(stream):
        call.note_accesses("gloo")
        return torch.ops.simcard.work(call.tensors, call.outputs, call.card)


def _all_reduce_sparse(*values):
    call = Call("allreduce_", values)
    if call.group._get_backend_name() != "gloo":
        raise RuntimeError("simcard: NCCL cannot take a sparse tensor.")
    for tensor in call.outputs:
        on_host = tensor.cpu()
        call.group.allreduce([on_host]).wait()
        tensor.copy_(on_host.to(call.card))
    return call.result(torch.ops.simcard.work(call.tensors, call.outputs, call.card))


def install():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in PUBLIC_NAMES:
            _c10d.impl(name, functools.partial(_dispatch, name), "CUDA", allow_override=True)
        _c10d.impl("allreduce_", _all_reduce_sparse, "SparseCUDA", allow_override=True)
