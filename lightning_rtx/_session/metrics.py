"""The `rtx/` metrics that the front ends log."""

from lightning_rtx._comm import RingEngine, RingStats
from lightning_rtx._data.elastic import ElasticData
from lightning_rtx._data.sampler import UnevenSampler
from lightning_rtx._session.state import RunState


def of_steps(state: RunState) -> dict[str, float]:
    return {"rtx/loss_scale": state.scale.value, "rtx/skipped_steps": state.skips.total}


def of_data(data: ElasticData, index: int, recoveries: int) -> dict[str, float]:
    """`index` is that of the step's last micro-batch."""
    found: dict[str, float] = {}
    if isinstance(sampler := data.sampler, UnevenSampler):
        fractions = sampler.shares(sampler.step_of(index)).fractions
        found |= {f"rtx/share_rank{rank}": each for rank, each in enumerate(fractions)}
    if data.config.recover_oom:
        found["rtx/oom_recoveries"] = recoveries
    return found


class Traffic:
    """Turns a ring's totals into the figures of one batch."""

    def __init__(self, ring: RingEngine | None) -> None:
        self._stats = ring.stats if ring else RingStats()
        self._host_seconds = ring.host_seconds if ring else 0.0

    def read(self, ring: RingEngine) -> dict[str, float]:
        """Give the figures since the last call."""
        stats, host_seconds = self._stats, self._host_seconds
        self._stats, self._host_seconds = ring.stats, ring.host_seconds
        batch = self._stats - stats
        return {
            "rtx/bytes_sent": batch.bytes_sent,
            "rtx/compression_ratio": batch.compression_ratio,
            "rtx/comm_wait_ms": batch.wait_seconds * 1000,
            "rtx/comm_host_ms": (self._host_seconds - host_seconds) * 1000,
        }
