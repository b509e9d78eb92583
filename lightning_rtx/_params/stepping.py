"""Let the user's own optimizer step on masters, or on this rank's rows of the parameters.

It keeps its class, its groups and its schedulers. Other tensors stand in the groups only while it
runs.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rtx._compat.autograd import has_step_hooks
from lightning_rtx._params.masters import Masters
from lightning_rtx._params.optimizers import without_step_hooks
from lightning_rtx._params.partition import buckets_of
from lightning_rtx._params.shard_lender import ShardLender
from lightning_rtx._params.sharded_tensor import ShardedTensor
from lightning_rtx._step.gradients import checksum, multiply, parameters_of
from lightning_rtx._step.optimizers import is_from_torch

PIECES, _LEAST_PIECE = 16, 1 << 17


class Weights(Protocol):
    """Brings the rows that the ranks have stepped to the model that each of them computes with."""

    def wait(self) -> None:
        """Complete what an earlier step has begun."""

    def buckets(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        """Group those of the parameters that `publish` is to get, in their order."""

    def publish(self, bucket: Sequence[Tensor]) -> None:
        """These parameters have been stepped."""

    def end_step(self) -> None: ...

    def overwrite(self, parameters: Sequence[Tensor]) -> None:
        """These have moved outside a step, so make the weights equal to their masters."""


class Stepper:
    """Swaps this rank's rows into an optimizer for each of its calls."""

    def __init__(self, masters: Masters) -> None:
        self.weights: Weights | None = None
        self.lender: ShardLender | None = None
        self._masters = masters
        self._stand_ins: dict[Tensor, Tensor] = {}
        self._is_swapped = False

    def step(self, optimizer: Optimizer, run: Callable[[], Any], multiplier: float) -> Any:
        """Step on the gradients times `multiplier`, a product that fp16 may not be able to hold.

        The optimizer's hooks run once, and see the model's own parameters.
        """
        if not has_step_hooks(optimizer):
            return self._step(optimizer, run, multiplier)

        def between_hooks(*_: Any, **__: Any) -> Any:
            with without_step_hooks(optimizer):
                return self._step(optimizer, run, multiplier)

        return Optimizer.profile_hook_step(between_hooks)(optimizer)

    def _step(self, optimizer: Optimizer, run: Callable[[], Any], multiplier: float) -> Any:
        masters, weights, result = self._masters, self.weights, None
        parameters = parameters_of(optimizer)
        if weights:
            weights.wait()
        if self.lender:
            self.lender.begin_change()
        multiply([p for p in parameters if p not in masters.low_precision], multiplier)
        buckets = weights.buckets(parameters) if weights else []
        for piece, finished in self._split_into_calls(optimizer, parameters, buckets):
            with self._swapped_in(optimizer, [p for p in piece if p.grad is not None], multiplier):
                result = run()
            for bucket in finished:
                assert weights is not None
                weights.publish(bucket)
        multiply([p for p in parameters if p in masters.low_precision], multiplier)
        if weights:
            weights.end_step()
        if self.lender:
            self.lender.end_change()
        return result

    def _split_into_calls(
        self, optimizer: Optimizer, parameters: list[Tensor], buckets: list[list[Tensor]]
    ) -> Iterator[tuple[list[Tensor], list[list[Tensor]]]]:
        """Split a step into calls, each with the buckets that it completes.

        So few gradients have a copy at a time, and weights travel while others are being stepped.
        Only torch's own optimizers are known to bear it.
        """
        if not is_from_torch(optimizer):
            yield parameters, buckets
            return
        bucketed = {parameter for bucket in buckets for parameter in bucket}
        rest = [p for p in parameters if p not in bucketed and p.grad is not None]
        least = total = sum(map(Tensor.numel, rest))
        if self._masters.low_precision or self._masters.offloads:
            least = max(total // PIECES, _LEAST_PIECE)
        yield from ((bucket, [bucket]) for bucket in buckets)
        yield from ((piece, []) for piece in buckets_of(rest, Tensor.numel, least))
        if not (buckets or rest):  # a scheduler warns unless it has seen a step
            yield [], []

    def wrap_methods(self, optimizer: Optimizer) -> None:
        """Swap the rows in for an optimizer's other methods too, such as schedule-free `eval`."""
        reference = weakref.ref(optimizer)
        for name, method in inspect.getmembers(type(optimizer), inspect.isfunction):
            is_static = isinstance(inspect.getattr_static(optimizer, name), staticmethod)
            if not (name.startswith("_") or is_static or hasattr(Optimizer, name)):
                vars(optimizer)[name] = functools.partial(self._call_with_rows, reference, method)

    def _call_with_rows(
        self, reference: Callable[[], Any], method: Any, *args: Any, **kwargs: Any
    ) -> Any:
        optimizer = reference()
        if self._is_swapped:
            return method(optimizer, *args, **kwargs)
        if self.weights:
            self.weights.wait()
        moving = [p for p in parameters_of(optimizer) if p.requires_grad or p in optimizer.state]
        with self._swapped_in(optimizer, moving, 1.0) as tensors:
            before = [checksum(tensor) for tensor in tensors]
            result = method(optimizer, *args, **kwargs)
            changes = [checksum(t) != old for t, old in zip(tensors, before, strict=True)]
        if self.weights and changes and torch.stack(changes).any():
            assert self.lender is not None
            self.lender.begin_change()
            self.weights.overwrite(parameters_of(optimizer))
            self.lender.end_change()
        return result

    @contextlib.contextmanager
    def _swapped_in(
        self, optimizer: Optimizer, chosen: Sequence[Tensor], multiplier: float
    ) -> Iterator[list[Tensor]]:
        masters = self._masters
        masters.mastered.update(filter(masters.is_kept, chosen))
        gradients = [parameter.grad for parameter in chosen]
        with torch.no_grad():
            shards = {p: rows for p in chosen if (rows := masters.rows_of(p)) is not None}
            tensors = {p: self._stand_in(p, rows, multiplier) for p, rows in shards.items()}
        lists = [list(group["params"]) for group in optimizer.param_groups]
        for group, given in zip(optimizer.param_groups, lists, strict=True):
            group["params"][:] = [tensors[p] for p in given if p in tensors]
        _rekey(optimizer, tensors)
        self._is_swapped = True
        try:
            yield list(tensors.values())
        finally:
            self._is_swapped = False
            _rekey(optimizer, {tensor: parameter for parameter, tensor in tensors.items()})
            for group, given in zip(optimizer.param_groups, lists, strict=True):
                group["params"][:] = given
            for parameter, gradient in zip(chosen, gradients, strict=True):
                if isinstance(gradient, ShardedTensor) and parameter.grad is not gradient:
                    parameter.grad = gradient
        for parameter, tensor in tensors.items():
            if tensor is not parameter:
                masters.write_back(parameter, shards[parameter], tensor.data)
                tensor.grad, tensor.data = None, tensor.new_empty(0)

    def _stand_in(self, parameter: Tensor, rows: Tensor, multiplier: float) -> Tensor:
        masters, partition = self._masters, self._masters.partition
        values = masters.optimizer_param(parameter, rows)
        if values is rows and not (partition.splits_tensors and partition.is_sharded(parameter)):
            return parameter
        gradient = parameter.grad
        if gradient is not None:
            gradient = partition.shard_of(parameter, gradient)
        if values is rows and not (
            isinstance(parameter, ShardedTensor) or partition.is_cut(parameter)
        ):
            # An optimizer may have settings for a parameter by its id, as bitsandbytes' have.
            parameter.grad = gradient
            return parameter
        if gradient is not None:
            if gradient.is_sparse:
                gradient = gradient.to(values.device, values.dtype, copy=True)
            elif parameter in masters.low_precision or gradient.device != values.device:
                gradient = masters.copy_for_step(parameter, gradient)
            if parameter in masters.low_precision and multiplier != 1:
                gradient.mul_(multiplier)
        if parameter not in self._stand_ins:  # always the same one: an optimizer may key by it
            self._stand_ins[parameter] = nn.Parameter(values.new_empty(0))
        tensor = self._stand_ins[parameter]
        vars(tensor).update(vars(parameter))
        tensor.data, tensor.grad = values, gradient
        return tensor


def _rekey(optimizer: Optimizer, keys: Mapping[Tensor, Tensor]) -> None:
    for old, new in keys.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)
