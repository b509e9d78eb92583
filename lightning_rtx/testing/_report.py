"""The outcome of a comparison of losses."""

import math
import os
import textwrap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_rtx._errors import RTXError

_WIDTH = 100


class Cause(NamedTuple):
    """One reason why the losses differ."""

    code: str
    evidence: str
    fix: str


Cause.__module__ = "lightning_rtx.testing"


class Difference(NamedTuple):
    parameter: str
    step: int
    share: float


@dataclass(frozen=True)
class ParityReport:
    single: list[float]
    """Each step's loss on one card."""
    multi: list[float]
    """Each step's loss on several, as the ranks' weighted mean."""
    world_size: int
    delta: float
    causes: list[Cause] = field(default_factory=list)
    """Empty if the losses agree, or if no cause was found."""
    _difference: Difference | None = None

    @property
    def first_differing_parameter(self) -> str | None:
        """Where the losses diverge and no cause was found: the first whose gradient differs."""
        return self._difference.parameter if self._difference else None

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
        return "\n".join(lines + ([] if first is None else self._explanation()))

    def _explanation(self) -> list[str]:
        if self.causes:
            rows = [
                textwrap.fill(
                    text, _WIDTH, initial_indent=f"{label:<10}", subsequent_indent=" " * 10
                )
                for cause in self.causes
                for label, text in zip(("", "cause", "evidence", "fix"), ("", *cause), strict=True)
            ]
            return rows
        if found := self._difference:
            return [
                "",
                f"No known cause was found. The first gradient to differ is that of "
                f"'{found.parameter}', by {found.share:.2%} at step {found.step}.",
                "Look for code that reads the rank or the world size, or mixes a batch's samples.",
            ]
        return [
            "",
            "No known cause was found, and up to that step no parameter's gradient differs by more "
            "than rounding.",
            "Training may magnify rounding, or the loss may have a term without a gradient.",
        ]

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Both curves and their difference, as a matplotlib figure. With `path`, it is saved."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise RTXError("plot needs matplotlib: pip install matplotlib") from None
        figure = Figure(figsize=(7, 5), layout="constrained")
        curves, gaps = figure.subplots(2, sharex=True, height_ratios=[2, 1])
        curves.plot(self.single, label="1 rank")
        curves.plot(self.multi, "--", label=f"{self.world_size} ranks")
        curves.set(ylabel="loss", title=", ".join(cause.code for cause in self.causes))
        curves.legend()
        gaps.plot(self._gaps, ".-", color="black")
        gaps.axhline(self.delta, color="red", linestyle=":", label="allowed")
        gaps.set_yscale("symlog", linthresh=self.delta / 100 or 1e-9)
        gaps.set(xlabel="step", ylabel="difference", ylim=(0, None))
        gaps.legend()
        if path is not None:
            figure.savefig(path)
        return figure
