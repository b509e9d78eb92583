"""Tell which backward passes and which steps a rank may take without the others.

Stock DDP joins the ranks only where it averages gradients. So a script may train a probe on one
rank, step under `no_sync`, or let some ranks run out of batches under `join`.
"""

import weakref

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rtx._comm import Communicator, SingleRank
from lightning_rtx._session.backward import BackwardPasses
from lightning_rtx._session.loop_traits import LoopTraits
from lightning_rtx._step.grad_state import GradState
from lightning_rtx._step.gradients import parameters_of
from lightning_rtx._step.graph import may_reach


class Solo:
    """Knows the parameters of a run's prepared models, and which steps follow an exchange."""

    def __init__(self, passes: BackwardPasses, traits: LoopTraits) -> None:
        self._passes, self._traits = passes, traits
        self._models, self._grads, self._exchanges = passes.models, passes.grads, passes.exchanges
        self._ids: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()
        self._shared: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    @property
    def is_allowed(self) -> bool:
        """Whether the user's loop decides who steps, and no option joins the ranks at each step."""
        models = self._models
        is_joined_by_option = self._passes.data or models.store.layout.stage or models.local_steps
        return not (
            models.world.size is None or self._traits.runs_every_backward or is_joined_by_option
        )

    def reaches_prepared_model(self, loss: Tensor) -> bool:
        # The ids from an earlier call settle nearly every case, without a walk over the models.
        if self._ids and may_reach(loss, self._is_prepared):
            return True
        self._read_models()
        return bool(self._ids) and may_reach(loss, self._is_prepared)

    def is_aside(self, optimizer: Optimizer) -> bool:
        """Whether it steps nothing of the prepared models, which another optimizer trains.

        It then involves no other rank.
        """
        if optimizer in self._shared or not (self._models.has_been_used and self.is_allowed):
            return False
        self._read_models()
        for each in (optimizer, *self._grads.optimizers):
            if any(map(self._is_prepared, parameters_of(each))):
                self._shared.add(each)
        return bool(self._shared) and optimizer not in self._shared

    def note_optimizers_aside(self) -> None:
        for optimizer in self._grads.optimizers:
            self._grads.of(optimizer).is_aside = self.is_aside(optimizer)

    def steps_alone(self, state: GradState) -> bool:
        """All ranks that step give the same answer, since each fact follows from a collective."""
        if state.is_aside or self._models.ddp_sync.has_joined:
            return True
        records = self._grads.records(state)
        is_weighted = any(each.counts.stated or not each.counts.weight for each in records)
        needs_one_scale = self._passes.state.is_scaling and self._models.has_been_used
        if not self.is_allowed or self._traits.can_stop or needs_one_scale or is_weighted:
            return False
        if records:
            return not any(record.is_synced for record in records)
        return self._passes.exchanges == self._exchanges  # as after a plain `loss.backward()`

    def comm_of(self, state: GradState) -> Communicator:
        """The ranks that have decided on this optimizer's step."""
        return SingleRank() if state.is_alone else self._models.comm

    def end_batch(self) -> None:
        self._exchanges = self._passes.exchanges

    def _is_prepared(self, parameter: Tensor) -> bool:
        return any(id(parameter) in ids for ids in self._ids.values())

    def _read_models(self) -> None:
        self._ids.update((model, set(map(id, model.parameters()))) for model in self._models)
