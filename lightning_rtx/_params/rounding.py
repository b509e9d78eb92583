"""Warn where updates round away in low-precision weights that have no fp32 master."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_rtx._compat.autograd import local_shard
from lightning_rtx._params.modules import sample_of, untracked
from lightning_rtx._step.gradients import checksum

_LONGEST_INTERVAL, _FIRST_SAMPLE = 1024, 32


class RoundingMonitor:
    """Warns of stalled weights. It looks after steps 1, 2, 4 and so on: a look waits for the card.

    It compares values, because a moving average is mostly updated through `data`.
    """

    def __init__(self, level: str) -> None:
        self._level, self._steps = level, 0
        self._seen: dict[Tensor, tuple[int, int]] = {}
        """The checksum of each weight that no optimizer steps, and how often it has changed."""
        self._samples: dict[Tensor, Tensor] = {}

    def is_due(self) -> bool:
        """Count a step, and say whether to look after it."""
        self._steps += 1
        return self._steps.bit_count() == 1 or not self._steps % _LONGEST_INTERVAL

    def check_untrained(self, names: Mapping[Tensor, str]) -> None:
        """Warn if a weight keeps changing that no optimizer steps. One change may be a load."""
        for parameter, name in names.items():
            if parameter.itemsize != 2 or parameter.is_meta:
                continue
            with untracked():
                now = int(checksum(local_shard(parameter)))
            before, changes = self._seen.get(parameter, (now, 0))
            self._seen[parameter] = now, changes + (now != before)
            if changes and now != before:
                warnings.warn(
                    f"The script keeps updating {name}, which amp.level={self._level!r} holds in "
                    f"{parameter.dtype}. Small updates round away there, so a moving average such "
                    "as an EMA teacher stalls. Keep it in fp32 by amp.custom_black_varnames, and "
                    "update it from `p.float()`. Or use 'o1'.",
                    stacklevel=1,
                )
                return

    def check_for_teacher(
        self, others: Mapping[Tensor, str], trained: Mapping[Tensor, str]
    ) -> None:
        """Warn if sharded weights mirror the trained ones. A stalled teacher may never change."""
        if self._steps != 1:
            return
        names = set(trained.values())
        stacks = {re.sub(r"\d+", "", name) for name in names}  # whose first blocks may be frozen
        twins = [p for p, n in others.items() if n in names or re.sub(r"\d+", "", n) not in stacks]
        shared = Counter(p.shape for p in twins) & Counter(p.shape for p in trained)
        if 2 * sum(shape.numel() for shape in shared.elements()) > sum(map(Tensor.numel, trained)):
            warnings.warn(
                f"{others[twins[0]]} and other weights that no optimizer steps mirror the trained "
                f"ones. If they are a moving average, it stalls under amp.level={self._level!r} in "
                "sharding.stage 3. Then use stage 1 or 2, or keep it in fp32 by "
                "amp.custom_black_varnames.",
                stacklevel=1,
            )

    def check_trained(self, parameters: list[Tensor]) -> None:
        """Warn if most values of these have not moved since the last look."""
        if self._steps < _FIRST_SAMPLE:
            return
        with untracked():
            before = self._samples
            self._samples = {p: sample_of(local_shard(p)) for p in parameters}
            same = [(before[p] == now).cpu() for p, now in self._samples.items() if p in before]
        if same and torch.cat(same).float().mean() > 0.5:
            warnings.warn(
                f"Most weights have stopped moving under amp.level={self._level!r}, which loses "
                "updates below the spacing of the half type. Use 'o2', which has fp32 masters.",
                stacklevel=1,
            )
