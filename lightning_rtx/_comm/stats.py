"""What the ring has done so far."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RingStats:
    """This rank's running totals, at one moment."""

    bytes_sent: int = 0
    bytes_uncompressed: int = 0
    """What the same messages would take in the gradients' own dtype."""
    wait_seconds: float = 0.0
    """Time for which the caller had nothing to do but wait for the ring."""

    @property
    def compression_ratio(self) -> float:
        return self.bytes_uncompressed / self.bytes_sent if self.bytes_sent else 1.0

    def __sub__(self, earlier: "RingStats") -> "RingStats":
        return RingStats(
            self.bytes_sent - earlier.bytes_sent,
            self.bytes_uncompressed - earlier.bytes_uncompressed,
            self.wait_seconds - earlier.wait_seconds,
        )


@dataclass
class Meter:
    """Totals that one thread adds to."""

    bytes_sent: int = 0
    bytes_uncompressed: int = 0
    wait_seconds: float = 0.0
