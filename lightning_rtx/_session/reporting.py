"""Keep a run's report, whose times travel with each step's agreement."""

from collections.abc import Sequence

from lightning_rtx._comm import RingStats, gradient_bytes
from lightning_rtx._report import Counters, Report, Row, Setup, measure_link
from lightning_rtx._report.link import sent_by_ddp
from lightning_rtx._session.models import Models
from lightning_rtx._step.decision import StepDecision
from lightning_rtx._step.extension import PendingStep, StepExtension
from lightning_rtx._step.run_state import RunState


class Reporting(StepExtension):
    """The report begins with the first step that all ranks take together."""

    def __init__(self, models: Models, state: RunState) -> None:
        self._models, self._state = models, state
        self._report: Report | None = None
        self._before, self._steps, self._skipped_before = self._stats, 0, 0
        self._ddp_bytes, self._is_joint = 0.0, False

    @property
    def _stats(self) -> RingStats:
        return self._models.ring.stats if self._models.ring else RingStats()

    @property
    def metrics(self) -> dict[str, float]:
        return self._report.metrics if self._report else {}

    def report(self, step: PendingStep) -> Row:
        return self._report.take_row() if self._report and not step.is_alone else Row()

    def after_decision(
        self,
        step: PendingStep,
        decision: StepDecision,
        reports: Sequence[object],
        rows: Sequence[Sequence[float]],
    ) -> StepDecision:
        if not step.is_alone:
            self._is_joint = True
            self._report = self._report or self._begin()
            self._report.add_rows(rows)
        return decision

    def _begin(self) -> Report:
        models, comm, device = self._models, self._models.comm, self._models.world.device
        first = next(models.parameters(), None)
        device = device if models.world.size or first is None else first.device
        nbytes = gradient_bytes(models.parameters())
        models.store.wait()
        # Ranks that have collected a model at different times must still send alike.
        nbytes = comm.broadcast_object(nbytes, 0)
        rate = measure_link(comm, device, nbytes) if models.config.ring.enable else None
        machines = comm.size // (models.world.machine_size or 1)
        setup = Setup(
            models.config,
            comm.rank,
            comm.size,
            device.type,
            ", ".join(type(model).__name__ for model in models),
            nbytes,
            rate,
            models.amp.precision,
            machines if machines > 1 else comm.size,
        )
        self._ddp_bytes, self._skipped_before = (
            sent_by_ddp(nbytes, comm.size),
            self._state.skips.total,
        )
        report = Report(setup, device, self)
        models.before_forward = report.before_forward
        return report

    def after_step(self, decisions: Sequence[StepDecision]) -> None:
        is_joint, self._is_joint = self._is_joint, False
        if self._report is None or not is_joint:
            return
        models, state, sent = self._models, self._state, self._stats - self._before
        self._steps += 1
        ddp_bytes = self._steps * self._ddp_bytes
        if not models.config.ring.enable:
            sent = RingStats(sent.bytes_sent + int(ddp_bytes))
        elif not (models.layout.stage or models.local_steps):
            ddp_bytes = sent.bytes_uncompressed
        skipped = state.skips.total - self._skipped_before
        self._report.end_step(Counters(sent.bytes_sent, ddp_bytes, state.scale.value, skipped))

    def close(self) -> None:
        if self._report is not None:
            self._report.close()
