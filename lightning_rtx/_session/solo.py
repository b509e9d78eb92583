"""Tell which backward passes and which steps a rank may take without the others.

Stock DDP joins the ranks only where it averages gradients. So a script may train a probe on one
rank, step under `no_sync`, or let some ranks run out of batches under `join`.
"""

import weakref
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rtx._comm import Communicator, SingleRank
from lightning_rtx._step.grad_state import GradState
from lightning_rtx._step.gradients import parameters_of
from lightning_rtx._step.graph import may_reach

if TYPE_CHECKING:
    from lightning_rtx._session.session import Session


class Solo:
    """Knows the parameters of a run's prepared models, and which steps follow an exchange."""

    def __init__(self, session: "Session") -> None:
        self._session: Session = weakref.proxy(session)  # a cycle would keep models alive
        self._models, self._exchanges = session.models, session.passes.exchanges
        self._ids: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()
        self._shared: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    @property
    def is_allowed(self) -> bool:
        """Whether the user's loop decides who steps, and no option joins the ranks at each step."""
        session, models = self._session, self._models
        is_joined_by_option = session.data or models.layout.stage or models.worker_ring
        return not (
            session.world.size is None or session.runs_every_backward or is_joined_by_option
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
        for each in (optimizer, *self._session.grads.optimizers):
            if any(map(self._is_prepared, parameters_of(each))):
                self._shared.add(each)
        return bool(self._shared) and optimizer not in self._shared

    def note_optimizers_aside(self) -> None:
        grads = self._session.grads
        for optimizer in grads.optimizers:
            grads.of(optimizer).is_aside = self.is_aside(optimizer)

    def steps_alone(self, state: GradState) -> bool:
        """All ranks that step give the same answer, since each fact follows from a collective."""
        session = self._session
        if state.is_aside or self._models.ddp_sync.has_joined:
            return True
        records = session.grads.records(state)
        is_weighted = any(each.counts.stated or not each.counts.weight for each in records)
        needs_one_scale = session.state.scale.is_active and self._models.has_been_used
        if not self.is_allowed or session.can_stop or needs_one_scale or is_weighted:
            return False
        if records:
            return not any(record.is_synced for record in records)
        return session.passes.exchanges == self._exchanges  # as after a plain `loss.backward()`

    def comm_of(self, state: GradState) -> Communicator:
        """The ranks that have decided on this optimizer's step."""
        return SingleRank() if state.is_alone else self._models.comm

    def end_batch(self) -> None:
        self._exchanges = self._session.passes.exchanges

    def _is_prepared(self, parameter: Tensor) -> bool:
        return any(id(parameter) in ids for ids in self._ids.values())

    def _read_models(self) -> None:
        self._ids.update((model, set(map(id, model.parameters()))) for model in self._models)
