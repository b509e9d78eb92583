"""The numbers that every front end logs for a step."""

from lightning_rtx._comm.ring import Ring
from lightning_rtx._comm.stats import RingStats
from lightning_rtx._step.scaler import LossScaler


class StepMetrics:
    def __init__(self, scaler: LossScaler, ring: Ring | None) -> None:
        self._scaler, self._ring = scaler, ring
        self._read = RingStats()

    def read(self) -> dict[str, float]:
        """The ring's numbers cover the time since the last call."""
        found = {
            "rtx/loss_scale": self._scaler.get_scale(),
            "rtx/skipped_steps": self._scaler.skipped_steps,
        }
        if self._ring is not None:
            before, self._read = self._read, self._ring.stats
            step = self._read - before
            found["rtx/bytes_sent"] = step.bytes_sent
            found["rtx/compression_ratio"] = step.compression_ratio
            found["rtx/comm_wait_ms"] = step.wait_seconds * 1000
        return found
