"""What units `.grad` is in: for each optimizer, one phase and one multiplier."""

import itertools
import weakref
from collections.abc import Callable, Iterable
from enum import Enum

from torch import Tensor
from torch.optim import Optimizer

from lightning_rtx._errors import RTXError
from lightning_rtx._step import gradients
from lightning_rtx._step.accumulation import Accumulation, BackwardRecord, counts_of
from lightning_rtx._step.counts import Counts, snapped
from lightning_rtx._step.decision import StepDecision
from lightning_rtx._step.optimizers import check_steps_after_backward


class Phase(Enum):
    """What `.grad` times the multiplier is."""

    ACCUMULATING = "the weighted sum of the backward passes so far"
    AGREED = "the true gradient, on which the ranks have decided"
    UNSCALED = "the true gradient, and the multiplier is 1"
    STEPPED = "what the last step left, which is the user's to zero"


class GradState:
    """The units of one optimizer's gradients. A call in the wrong phase raises."""

    def __init__(self, number: int, parameters: Callable[[], list[Tensor]]) -> None:
        self.number, self.parameters = number, parameters
        self.phase, self.multiplier = Phase.STEPPED, 1.0
        self.shared_params: set[Tensor] = set()
        """The parameters whose `.grad` is scaled by another optimizer's multiplier."""
        self.decision: StepDecision | None = None
        """It is set from the agreement until the step."""
        self.is_true = True
        """Whether `.grad` is known to be the true gradient, without an agreement."""
        self.is_alone = False
        """Whether this rank has made the decision by itself."""
        self.is_aside = False
        """Whether the optimizer is outside the prepared models. Other ranks may not have it."""

    @property
    def own_params(self) -> list[Tensor]:
        """The parameters whose gradients are in this state's units."""
        found = self.parameters()
        return [p for p in found if p not in self.shared_params] if self.shared_params else found

    def accumulate(self, multiplier: float) -> None:
        """Bring `.grad` to the units of the backward pass that is about to add to it."""
        if self.phase is Phase.STEPPED:
            self.multiplier = multiplier
        elif self.decision is not None:  # clipped or unscaled before the step's last backward
            self.multiplier /= self.decision.factor
        self.phase, self.decision, self.is_true = Phase.ACCUMULATING, None, False
        self.rescale(multiplier)

    def rescale(self, multiplier: float) -> None:
        """Change the multiplier, and `.grad` with it, so that their product stays."""
        self._require_phase(Phase.ACCUMULATING, Phase.AGREED)
        factor = snapped(self.multiplier / multiplier)
        if factor != 1:
            gradients.multiply(self.own_params, factor)
        self.multiplier = multiplier

    def squares(self, factor: float) -> Tensor:
        """Each gradient's sum of squares. The same pass multiplies `.grad` by `factor`."""
        self._require_phase(Phase.ACCUMULATING)
        self.multiplier /= factor
        parameters = self.parameters()
        if self.shared_params:
            gradients.multiply(self.own_params, factor)
        return gradients.squares(
            parameters, parameters[0].device, 1.0 if self.shared_params else factor
        )

    def agree(self, decision: StepDecision, *, is_final: bool = True) -> None:
        """Take the ranks' decision. If it is a final one to skip, the true gradient is zero."""
        self._require_phase(Phase.ACCUMULATING)
        self.phase, self.decision = Phase.AGREED, decision
        self.multiplier = snapped(self.multiplier * decision.factor)
        if is_final and not decision.is_clean:
            self.multiplier = 1.0
            gradients.zero(self.parameters())

    def clip(self, coefficient: float) -> None:
        """Multiply the true gradient. That costs no pass of its own."""
        self._require_phase(Phase.AGREED)
        self.multiplier *= coefficient
        gradients.multiply(self.shared_params, coefficient)

    def unscale(self, *, in_step: bool = False) -> float:
        """Make `.grad` the true gradient. With `in_step`, the caller applies what is returned."""
        self._require_phase(Phase.AGREED, Phase.UNSCALED)
        if self.phase is Phase.AGREED and (self.shared_params or not in_step):
            self.rescale(1.0)
        left, self.phase, self.multiplier = self.multiplier, Phase.UNSCALED, 1.0
        return left

    def end_step(self) -> None:
        """End the step, whether it was taken, skipped or given up."""
        self.phase, self.multiplier, self.decision, self.is_true = Phase.STEPPED, 1.0, None, True

    def _require_phase(self, *phases: Phase) -> None:
        if self.phase not in phases:
            raise RTXError(
                f"The gradients of optimizer {self.number} are {self.phase.name.lower()}, and this "
                f"call needs them {' or '.join(phase.name.lower() for phase in phases)}."
            )


class GradStates:
    """The `GradState` of each optimizer of a run, and the backward passes that they hold.

    Each parameter is in the units of exactly one state. A loop of the user's own may name an
    optimizer only at its first step, so one more state has the parameters of no known optimizer.
    """

    def __init__(self, model_parameters: Callable[[], Iterable[Tensor]]) -> None:
        self.accumulation = Accumulation()
        self._model_parameters = model_parameters
        self._optimizers: dict[GradState, weakref.ref[Optimizer]] = {}
        self._numbers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._count = itertools.count()
        self._unclaimed = GradState(-1, _weakly(self._unclaimed_parameters))
        self.knows_optimizers = False
        """Whether a front end has named them, or the first batch has shown them."""
        self._has_leftovers = False

    @property
    def states(self) -> list[GradState]:
        """Apart from those that are aside, they are the same and in one order on every rank."""
        return [*self._optimizers, self._unclaimed]

    @property
    def optimizers(self) -> list[Optimizer]:
        return [found for each in self._optimizers.values() if (found := each()) is not None]

    @property
    def may_have_several(self) -> bool:
        return len(self.optimizers) > 1 or not self.knows_optimizers

    @property
    def needs_tracing(self) -> bool:
        return self.may_have_several or self._has_leftovers

    def parameters(self) -> set[Tensor]:
        """Every parameter that is known."""
        found = (p for state in self._optimizers for p in state.parameters())
        return {*found, *self._model_parameters(), *self.accumulation.reached}

    def others(self, state: GradState) -> list[Tensor]:
        return [p for other in self._optimizers if other is not state for p in other.parameters()]

    def of(self, optimizer: Optimizer) -> GradState:
        for state, reference in self._optimizers.items():
            # A front end's wrapper stands for the optimizer whose groups it shows.
            known = reference()
            if known is not None and known.param_groups is optimizer.param_groups:
                return state
        check_steps_after_backward(optimizer)
        if optimizer not in self._numbers:
            self._numbers[optimizer] = next(self._count)
        state = GradState(self._numbers[optimizer], _ParametersOf(optimizer))
        state.phase, state.multiplier = self._unclaimed.phase, self._unclaimed.multiplier
        state.is_true = self._unclaimed.is_true
        state.shared_params = set(self.others(state)).intersection(state.parameters())
        self._optimizers[state] = weakref.ref(optimizer)
        return state

    def is_wrapper(self, optimizer: Optimizer) -> bool:
        """Whether it stands for another optimizer, which a front end has prepared."""
        groups = optimizer.param_groups
        return any(
            each is not optimizer and each.param_groups is groups for each in self.optimizers
        )

    def take_shared_params(self, state: GradState) -> None:
        """Take over shared parameters before the agreement, unless their gradients are true ones.

        An optimizer that is left with none, as after a change of optimizer, is forgotten until it
        is used again.
        """
        mine = set(state.parameters()) if len(self._optimizers) > 1 else set()
        state.shared_params = set()
        for other in list(self._optimizers):
            shared = set() if other is state else mine.intersection(other.own_params)
            if not shared:
                continue
            if other.phase is not Phase.ACCUMULATING:
                state.shared_params |= shared
                continue
            gradients.multiply(shared, snapped(other.multiplier / state.multiplier))
            other.shared_params |= shared
            if not other.own_params:
                del self._optimizers[other]

    def records(self, state: GradState) -> list[BackwardRecord]:
        if state is not self._unclaimed:
            return self.accumulation.held_by(state.number, state.parameters)
        records = self.accumulation.records
        return self.accumulation.sharing(records[-1]) if records else []

    def pass_counts(self, state: GradState) -> Counts:
        return counts_of(self.records(state))

    def begin_backward(self, record: BackwardRecord, multiplier: float) -> list[Tensor]:
        """Enter a pass. Returns the parameters that had been agreed on, and now sum again."""
        reopened: list[Tensor] = []
        for state in self.states:
            if state.decision is not None:
                if record.reached is not None and record.reached.isdisjoint(state.parameters()):
                    continue
                reopened += state.parameters()
            # Also a state that the pass does not reach here, since it may on another rank.
            state.accumulate(multiplier)
        self.accumulation.add_pass(record)
        return reopened

    def end_batch(self) -> None:
        self.accumulation.merge()
        self.knows_optimizers, self._has_leftovers = True, bool(self.accumulation.records)
        if not self._has_leftovers:
            self._unclaimed.end_step()

    def forget_passes(self) -> None:
        """After a step was given up, clear the gradients that belong to no known optimizer too."""
        gradients.zero(self._unclaimed.parameters())
        self._unclaimed.end_step()
        self.accumulation.records = []

    def _unclaimed_parameters(self) -> list[Tensor]:
        return list(self.parameters().difference(self.others(self._unclaimed)))


class _ParametersOf:
    """Lists an optimizer's parameters, and keeps neither it nor them alive."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._first = list(map(gradients.weakly, gradients.parameters_of(optimizer)))

    def __call__(self) -> list[Tensor]:
        if (optimizer := self._optimizer()) is not None:
            return gradients.parameters_of(optimizer)
        # Ranks collect garbage at different times, and must still give the same answer.
        return gradients.alive(self._first)


def _weakly(method: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
    """Avoid a reference cycle, which would keep gradients on the card until the next collection."""
    reference = weakref.WeakMethod(method)
    return lambda: (reference() or list)()
