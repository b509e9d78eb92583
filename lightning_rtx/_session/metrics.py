"""The `rtx/` metrics that the front ends log."""

from lightning_rtx._comm import RingEngine, RingStats
from lightning_rtx._data.elastic import ElasticData
from lightning_rtx._data.sampler import UnevenSampler
from lightning_rtx._step.run_state import RunState


class Metrics:
    """Reads the figures of each batch from a run's totals."""

    def __init__(self, state: RunState, data: ElasticData | None, ring: RingEngine | None) -> None:
        self.latest: dict[str, float] = {}
        self._state, self._data = state, data
        self._stats = ring.stats if ring else RingStats()
        self._host_seconds = ring.host_seconds if ring else 0.0

    def end_batch(self, ring: RingEngine | None, index: int, recoveries: int) -> None:
        """`index` is that of the step's last micro-batch."""
        state, data = self._state, self._data
        found = {"rtx/loss_scale": state.scale.value, "rtx/skipped_steps": state.skips.total}
        if data and isinstance(data.sampler, UnevenSampler):
            fractions = data.sampler.shares(data.sampler.step_of(index)).fractions
            found |= {f"rtx/share_rank{rank}": each for rank, each in enumerate(fractions)}
        if data and data.config.recover_oom:
            found["rtx/oom_recoveries"] = recoveries
        if ring is not None:
            found |= self._traffic_since_last_read(ring)
        self.latest = found

    def _traffic_since_last_read(self, ring: RingEngine) -> dict[str, float]:
        stats, host_seconds = self._stats, self._host_seconds
        self._stats, self._host_seconds = ring.stats, ring.host_seconds
        batch = self._stats - stats
        return {
            "rtx/bytes_sent": batch.bytes_sent,
            "rtx/compression_ratio": batch.compression_ratio,
            "rtx/comm_wait_ms": batch.wait_seconds * 1000,
            "rtx/comm_host_ms": (self._host_seconds - host_seconds) * 1000,
        }
