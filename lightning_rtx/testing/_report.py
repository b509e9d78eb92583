"""The outcome of a comparison of losses."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ParityReport:
    single: list[float]
    """Each step's loss on one card."""
    multi: list[float]
    """Each step's loss on several, as the ranks' weighted mean."""
    world_size: int
    delta: float

    @property
    def _gaps(self) -> list[float]:
        # A loss that is not finite agrees with nothing.
        gaps = (abs(one - many) for one, many in zip(self.single, self.multi, strict=True))
        return [math.inf if math.isnan(gap) else gap for gap in gaps]

    @property
    def max_delta(self) -> float:
        return max(self._gaps)

    @property
    def first_divergent_step(self) -> int | None:
        """The first step, counted from 0, at which the losses differ by more than `delta`."""
        return next((step for step, gap in enumerate(self._gaps) if gap > self.delta), None)

    def __str__(self) -> str:
        first = self.first_divergent_step
        verdict = "agree at every step" if first is None else f"first diverge at step {first}"
        lines = [
            f"The losses on 1 and {self.world_size} ranks {verdict}: the largest difference is "
            f"{self.max_delta:.3g}, and {self.delta:g} is allowed.",
            f"{'step':>6} {'single':>12} {'multi':>12} {'difference':>12}",
        ]
        start = max(0, (first or 0) - 3)
        rows = list(enumerate(zip(self.single, self.multi, self._gaps, strict=True)))
        for step, (one, many, gap) in rows[start : start + 12]:
            lines.append(f"{step:>6} {one:>12.6g} {many:>12.6g} {gap:>12.3g}")
        return "\n".join(lines)
