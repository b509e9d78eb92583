"""The features that take part in each step of a run, in one order on all ranks."""

from collections.abc import Iterator

from lightning_rtx._session.backward import BackwardPasses
from lightning_rtx._session.loop_traits import LoopTraits
from lightning_rtx._session.pace import Pace
from lightning_rtx._session.replicas import ReplicaCheck
from lightning_rtx._session.reporting import Reporting
from lightning_rtx._session.solo import Solo
from lightning_rtx._step.extension import StepExtension


class Extensions:
    """Iterates over a run's `StepExtension`s. Local steps join them with the first model."""

    def __init__(
        self, passes: BackwardPasses, solo: Solo, traits: LoopTraits, *, has_loaded: bool
    ) -> None:
        self._models = passes.models
        self._pace = Pace(passes.models, passes.data)
        self._replicas = ReplicaCheck(passes, solo, traits, has_loaded=has_loaded)
        self.reporting: Reporting | None = None

    def by_name(self) -> dict[str, StepExtension]:
        """Return each under the key that its state has in a checkpoint."""
        found: dict[str, StepExtension] = {"pace": self._pace}
        if self._models.local_steps is not None:
            found["local_steps"] = self._models.local_steps
        if self._models.frozen is not None:
            found["frozen"] = self._models.frozen
        found["replicas"] = self._replicas
        if self.reporting is not None:
            found["report"] = self.reporting
        return found

    def __iter__(self) -> Iterator[StepExtension]:
        return iter(self.by_name().values())
