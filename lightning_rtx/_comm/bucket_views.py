"""Make DDP's `gradient_as_bucket_view` invisible to the user's code.

With that option `p.grad` is the reducer's own view of a bucket, which saves a copy of all
gradients. It differs from an ordinary gradient in three ways, and each is undone here:

- Rebinding its `data` cuts the reducer off from the bucket, and `detach_` raises. So the user gets
  an alias of the view.
- The next backward overwrites a gradient that the user has kept. So if a bucket's memory is held
  by anybody else, it is left to them: the reducer moves to new memory, and hands out copies.
- The reducer drops a gradient that lies elsewhere, where it would otherwise write the mean into
  it. So such a gradient is written and put back, if anybody still holds it.
"""

import itertools
import operator
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._comm.tensors import as_real, gradients_of, lack_gradients
from lightning_rtx._compat import distributed as c10d
from lightning_rtx._compat.autograd import at_end_of_backward, base_of, is_in_backward
from lightning_rtx._compat.hooks import RunHook


@dataclass
class _Bucket:
    """One of the reducer's buffers, with those of its views that have been a gradient."""

    buffer: Tensor
    storage: UntypedStorage
    """The memory in which the reducer made the buffer."""
    views: dict[Tensor, Tensor] = field(default_factory=dict)
    """The reducer's view for each parameter."""
    own_uses: int = 0
    """The references to `storage` that the reducer and this object account for."""
    moved: set[Tensor] | None = None
    """Once the buffer has left `storage`, the parameters whose views went with it."""

    def aliased(self) -> list[Tensor]:
        """List the parameters whose gradients lie in their views."""
        found = []
        for parameter, view in self.views.items():
            grad = parameter.grad
            if grad is view:  # left by a backward that raised
                grad = parameter.grad = view.data
            if grad is not None and _is_alias(grad, view):
                found.append(parameter)
        return found

    def move(self) -> None:
        """Give the reducer new memory. Its tensors are the very ones that we hold."""
        self.moved = set(self.views)
        storage = self.storage.clone()
        for tensor in (self.buffer, *self.views.values()):
            tensor.data = _on(storage, tensor, tensor.storage_offset(), tensor.stride())


class _Replaced(NamedTuple):
    """A gradient that the reducer is about to replace by a view. It is not kept alive."""

    tensor: "weakref.ref[Tensor]"
    storage: "weakref.ref[UntypedStorage]"
    offset: Any
    stride: tuple[int, ...]

    @staticmethod
    def of(grad: Tensor) -> "_Replaced":
        storage = weakref.ref(grad.untyped_storage())
        return _Replaced(weakref.ref(grad), storage, grad.storage_offset(), grad.stride())

    def if_held(self, like: Tensor) -> Tensor | None:
        if (tensor := self.tensor()) is not None:
            return tensor
        storage = self.storage()
        return None if storage is None else _on(storage, like, self.offset, self.stride)


class BucketViews:
    """Stands between one DDP model's bucket views and the gradients that the user sees."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self._model = weakref.ref(model)  # whose reducer holds this object, unseen by the collector
        self._parameters = [p for p in c10d.reduced_parameters(model) if p.numel()]
        self._buckets: dict[Tensor, _Bucket] = {}
        """What is known about each of the reducer's buffers."""
        self._buffers: list[Tensor] = []
        """The buffers that the current backward has reduced so far."""
        self._replaced: dict[Tensor, _Replaced] = {}
        self._is_prepared = self._has_reduced = False
        model.register_forward_hook(RunHook(torch.compiler.disable(self._after_forward)))

    def _after_forward(self, model: DistributedDataParallel, _: Any, output: Any) -> None:
        """Arrange to hear of a backward for which nobody calls `before_backward`."""
        if not (torch.is_grad_enabled() and model.require_backward_grad_sync):
            return
        self._is_prepared = False
        nodes = {tensor.grad_fn for tensor in c10d.output_tensors(output) if tensor.grad_fn}
        for node in nodes:
            node.register_prehook(self._on_backward)
        if not nodes:
            self.before_backward()

    def _on_backward(self, _: Any) -> None:
        if not self._is_prepared:
            self.before_backward()

    def before_backward(self) -> None:
        """Find out who holds gradients, before the reducer writes to its buckets.

        Callbacks that the caller queues behind the reducer's, after this, see the final gradients.
        """
        self._is_prepared = True
        if is_in_backward():
            self._queue_after_reducer()
        in_place, has_gradients = set(), not all(lack_gradients(self._parameters))
        for bucket in self._buckets.values():
            if bucket.moved is not None:
                continue
            aliased = bucket.aliased() if has_gradients else []
            if c10d.use_count(bucket.storage) > bucket.own_uses + len(aliased):
                bucket.move()
            else:
                in_place.update(aliased)
        self._replaced = {
            parameter: _Replaced.of(grad)
            for parameter in (self._parameters if has_gradients else ())
            if (grad := parameter.grad) is not None and parameter not in in_place
            if not grad.is_sparse
        }

    def on_bucket(self, grad_bucket: torch.distributed.GradBucket) -> None:
        """Call this from the communication hook, before the exchange."""
        if not is_in_backward():  # a rank that has joined sends zeros, from buffers of their own
            return
        buffer = grad_bucket.buffer()
        if grad_bucket.index() == 0:
            self._buffers = []
        if not buffer.is_sparse:
            self._buffers.append(buffer)
        bucket = self._buckets.get(buffer)
        if bucket and bucket.moved is not None:
            _fetch_unmoved(bucket.storage, buffer, grad_bucket.parameters(), bucket.moved)
        if grad_bucket.is_last():
            self._has_reduced = True
            self._queue_after_reducer()

    def _queue_after_reducer(self) -> None:
        # The reducer has yet to queue its own callback, so ours must queue another.
        at_end_of_backward(lambda: at_end_of_backward(self._after_backward))

    def _after_backward(self) -> None:
        if not self._has_reduced:
            return
        self._buckets = {
            buffer: self._buckets.get(buffer) or _Bucket(buffer, buffer.untyped_storage())
            for buffer in self._buffers
        }
        self._buffers, self._is_prepared, self._has_reduced = [], False, False
        self._hand_out()
        self._rebuild()

    def _hand_out(self) -> None:
        """Replace each gradient that is a view of the reducer's, and count the other references."""
        replaced, self._replaced = self._replaced, {}
        if not replaced and self._hand_out_as_before():
            return
        aliases = dict.fromkeys(self._buckets, 0)
        for parameter in self._parameters:
            grad = parameter.grad
            if grad is None or grad.is_sparse:
                continue
            bucket = self._buckets.get(base_of(grad))
            if bucket is not None and not grad.requires_grad:
                view = bucket.views[parameter] = grad
                held = replaced[parameter].if_held(view) if parameter in replaced else None
                if held is not None and held is not view:
                    parameter.grad = held.copy_(view.data)
                else:
                    parameter.grad = view.data if bucket.moved is None else view.data.clone()
        for buffer, bucket in self._buckets.items():
            for parameter, view in bucket.views.items():
                grad = parameter.grad
                aliases[buffer] += grad is not None and grad is not view and _is_alias(grad, view)
            bucket.own_uses = c10d.use_count(bucket.storage) - aliases[buffer]

    def _hand_out_as_before(self) -> bool:
        """Take the short way if every gradient is the view that it was the last time."""
        buckets = self._buckets.values()
        if sum(len(b.views) for b in buckets if b.moved is None) < len(self._parameters) or not all(
            all(map(operator.is_, gradients_of(b.views), b.views.values())) for b in buckets
        ):
            return False
        for bucket in buckets:
            bucket.own_uses = c10d.use_count(bucket.storage)
            aliases = map(operator.attrgetter("data"), bucket.views.values())
            deque(map(setattr, bucket.views, itertools.repeat("grad"), aliases), maxlen=0)
        return True

    def _rebuild(self) -> None:
        """Rebuild the buckets now. In the next forward, DDP would set its new views unseen."""
        model = self._model()
        if model is None or not c10d.may_rebuild_buckets(model):
            return
        dense = [p for p in self._parameters if p.grad is not None and not p.grad.is_sparse]
        replaced = {p: _Replaced.of(p.grad) for p in dense if p.grad is not None}
        if c10d.rebuild_buckets(model):
            buffers = {base_of(p.grad) for p in dense if p.grad is not None} - {None}
            self._buckets = {b: _Bucket(b, b.untyped_storage()) for b in buffers}
            self._replaced = replaced
            self._hand_out()


def _is_alias(grad: Tensor, view: Tensor) -> bool:
    return not grad.is_sparse and grad.is_set_to(view)


def _on(storage: UntypedStorage, like: Tensor, offset: Any, stride: tuple[int, ...]) -> Tensor:
    return like.data.new_empty(0).set_(storage, offset, like.shape, stride)


def _fetch_unmoved(
    old: UntypedStorage, buffer: Tensor, parameters: list[Tensor], moved: set[Tensor]
) -> None:
    """Copy in what the reducer wrote to views that are still in a bucket's `old` memory.

    Those had never been a gradient, so we could not move them, and nobody holds their part of it.
    The reducer itself copies the mean back to them.
    """
    if moved.issuperset(parameters):
        return
    sizes = [parameter.numel() * (1 + parameter.is_complex()) for parameter in parameters]
    sources, targets = (
        as_real(flat).view(-1).split(sizes) for flat in (_on(old, buffer, 0, (1,)), buffer.data)
    )
    for parameter, source, target in zip(parameters, sources, targets, strict=True):
        if parameter not in moved:
            target.copy_(source)
