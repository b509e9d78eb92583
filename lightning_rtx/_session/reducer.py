"""Bring DDP's reducer to the end of a backward that has stopped half way on this rank.

The other ranks wait for its buckets, and it can be reset only on all ranks at once, at the price of
allocating the buckets anew. So the gradients that are missing are marked ready as they stand.
"""

import weakref
from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from lightning_rtx._compat import ddp as private
from lightning_rtx._compat.distributed import reduced_parameters
from lightning_rtx._errors import ElasticityConfigError
from lightning_rtx._step import gradients
from lightning_rtx._step.graph import EmptyLosses, empty_sparse, sparse_weights


class Reducer:
    """Knows which gradients one DDP model's reducer has had in the backward under way."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self._model = weakref.ref(model)
        self._parameters = list(map(gradients.weakly, reduced_parameters(model)))
        """In the reducer's own order."""
        self._hooks: dict[int, RemovableHandle] = {}
        self._ready: set[int] = set()
        self._syncs = False

    @property
    def is_alive(self) -> bool:
        return self._model() is not None

    @property
    def model(self) -> DistributedDataParallel:
        model = self._model()
        assert model is not None
        return model

    def register_hooks(self) -> None:
        """Hook each parameter behind the reducer's own hook, unless that is done."""
        if self.model.static_graph:
            raise ElasticityConfigError(
                "elasticity.recover_oom cannot be used with static_graph=True, under which DDP "
                "cannot accumulate micro-batches. Drop one of them."
            )
        if len(self._hooks) < len(self._parameters):
            for index, parameter in self._trained().items():
                if index not in self._hooks:
                    node = get_gradient_edge(parameter).node
                    self._hooks[index] = node.register_hook(partial(_note, self._ready, index))

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def begin_pass(self, *, syncs: bool) -> None:
        self._ready.clear()
        self._syncs = syncs and self.model.require_backward_grad_sync

    @property
    def _is_exchanging(self) -> bool:
        return self._syncs and bool(self._ready)

    def expect_backward(self) -> None:
        """Unless the exchange has begun, do as a forward that uses every parameter and syncs."""
        if not self._is_exchanging:
            self.model.require_forward_param_sync = False  # the step has had its broadcast
            with torch.enable_grad():
                output = EmptyLosses().make([], [self.model], (), touch_all=True)
                private.replay_forward(self.model, output, syncs=True, has_begun=False)

    def is_stuck(self, reached: Collection[Tensor]) -> bool:
        """Whether all buckets were sent, so that the failure has dropped the reducer's callback."""
        return self._is_exchanging and not self._missing(reached)

    def send_rest(self, reached: Collection[Tensor]) -> None:
        """Call this inside a backward. `reached` are the leaves of the one that has failed."""
        sparse = sparse_weights(self.model.modules())
        for index, parameter in self._missing(reached).items():
            if parameter in sparse and parameter.grad is None:
                parameter.grad = empty_sparse(parameter.detach())
            private.mark_ready(self.model, index)

    def reset_buckets(self) -> None:
        private.reset_reducer(self.model)

    def _trained(self) -> dict[int, Tensor]:
        found = enumerate(reference() for reference in self._parameters)
        return {index: p for index, p in found if p is not None and p.requires_grad}

    def _missing(self, reached: Collection[Tensor]) -> dict[int, Tensor]:
        """They come last parameter first, as in a backward."""
        # At its first gradient, the reducer has marked by itself those that it has found unused.
        has_marked = self._is_exchanging and self.model.find_unused_parameters
        return {
            index: parameter
            for index, parameter in reversed(self._trained().items())
            if not (self._is_exchanging and index in self._ready)
            if not has_marked or parameter in reached
        }


def _note(ready: set[int], index: int, *_: object) -> None:
    ready.add(index)
