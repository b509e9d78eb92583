"""Describe one call of a c10d op on card tensors, and run it on their memory over gloo."""

import math

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

PUBLIC_NAMES = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce_coalesced",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather_into_tensor",
    "allgather_into_tensor_coalesced_": "all_gather_into_tensor_coalesced",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor_coalesced",
    "gather_": "gather",
    "scatter_": "scatter",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all_single",
    "barrier": "barrier",
    "send": "send",
    "recv_": "recv",
}
"""Each of c10d's ops, and the function of `torch.distributed` that calls it."""

_ops = torch.ops.simcard


class Call:
    """`values` are the op's arguments in their order, without trailing defaults."""

    def __init__(self, op_name, values):
        self._op, self.name = getattr(torch.ops.c10d, op_name).default, PUBLIC_NAMES[op_name]
        declared = self._op._schema.arguments
        self._arguments = {each.name: each.default_value for each in declared}
        self._arguments.update(zip(self._arguments, values, strict=False))
        self._values = values
        self.group = dist.ProcessGroup.unbox(self._arguments["process_group"])
        self.is_async = self._arguments.get("async_op", True)
        self.is_point_to_point = self.name in ("send", "recv")
        # An op's first argument is what it writes, and any other tensors are its inputs.
        self.outputs, self.inputs = _tensors(values[0]), _tensors(values[1:])
        self.tensors = self.outputs + self.inputs
        self.card = self.tensors[0].device
        is_root = self._arguments.get("root_rank") == self.group.rank()
        self._writes = not (self.name == "send" or (self.name == "broadcast" and is_root))

    @property
    def peers(self):
        if self.is_point_to_point:
            return [self._arguments["dst" if self.name == "send" else "src"]]
        return [rank for rank in range(self.group.size()) if rank != self.group.rank()]

    @property
    def is_hollow(self):
        return any(_ops.is_hollow(_dense_part(tensor)) for tensor in self.tensors)

    @property
    def _reduction(self):
        if "reduce_op" not in self._arguments:
            return None
        return dist.ReduceOp.RedOpType(_ops.reduce_op_number(self._arguments["reduce_op"])).name

    @property
    def _averages_integers(self):
        """NCCL rounds such a mean towards zero, and gloo refuses it."""
        return self._reduction == "AVG" and not self.outputs[0].is_floating_point()

    def describe(self, peer):
        """Say what this rank does with a peer, and what that peer must then do with this one."""
        first = (self.inputs if self.name.startswith(("gather", "all_gather")) else self.outputs)[0]
        dtype = str(first.dtype).removeprefix("torch.")
        if self.is_point_to_point:
            other = "recv" if self.name == "send" else "send"
            return tuple(f"{name} of {first.nbytes} bytes" for name in (self.name, other))
        if self.name.startswith("all_to_all"):
            sent, received = self.counts(peer)
            text = f"{self.name} of {dtype}, sending {{}} and receiving {{}} values"
            return text.format(sent, received), text.format(received, sent)
        text = self.name if self.name == "barrier" else f"{self.name} of {first.numel()} {dtype}"
        if self._reduction:
            text += f" by {self._reduction}"
        if "root_rank" in self._arguments:
            text += f" with root {self._arguments['root_rank']}"
        return text, text

    def counts(self, peer):
        """How many values an all-to-all sends to a peer, and how many it receives."""
        if self.name == "all_to_all":
            return self.inputs[peer].numel(), self.outputs[peer].numel()
        counts = []
        for side in ("input", "output"):
            tensor, splits = self._arguments[side], self._arguments[f"{side}_split_sizes"]
            rows = splits[peer] if splits else len(tensor) // self.group.size()
            counts.append(rows * math.prod(tensor.shape[1:]))
        return counts

    def note_accesses(self, backend):
        """Note on the current stream what the transfer reads and writes."""
        for tensors, writes in [(self.inputs, False), (self.outputs, self._writes)]:
            for tensor in tensors:
                _ops.access(_dense_part(tensor), writes, f"{backend}'s {self.name}")

    def start_on_host(self, gloo):
        """Give gloo's `Work`. Sends and receives lose their tags."""
        arguments = tree_map_only(torch.Tensor, _on_host, self._arguments)
        is_nccl = gloo is not self.group
        if is_nccl and "_tensor" in self.name:  # whose shapes NCCL ignores
            arguments = tree_map_only(torch.Tensor, lambda each: each.view(-1), arguments)
        if is_nccl and self._averages_integers:
            arguments["reduce_op"] = _ops.sum_op()
        arguments["process_group"] = gloo.boxed()
        if self.is_point_to_point:
            arguments["tag"] = 0
        found = self._op(*arguments.values())
        return dist.Work.unbox(found[-1] if isinstance(found, tuple) else found)

    def finish_for_nccl(self):
        """Call this once gloo's work is done."""
        if self._averages_integers:
            for tensor in self.outputs:
                _on_host(tensor).div_(self.group.size(), rounding_mode="trunc")

    def result(self, work):
        """What the op returns, given its boxed `Work`."""
        return (self._values[0], work) if len(self._op._schema.returns) > 1 else work


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _dense_part(tensor):
    return tensor._values() if tensor.is_sparse else tensor.detach()


def _on_host(tensor):
    if tensor.is_sparse:
        raise NotImplementedError("simcard: a collective cannot take a card's sparse tensor.")
    return _ops.on_host(tensor.detach())
