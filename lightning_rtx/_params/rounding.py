"""Find where updates round away in low-precision weights that have no fp32 master."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from lightning_rtx._compat.autograd import local_shard
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.frozen.tensor import storage_of
from lightning_rtx._params.modules import sample_of, untracked
from lightning_rtx._params.sharded_tensor import shard_of
from lightning_rtx._step.gradients import checksum

_LONGEST_INTERVAL, _FIRST_SAMPLE = 1024, 32
_MOST_EDITS = 3


class RoundingMonitor:
    """Looks at the weights after steps 1, 2, 4 and so on, since a look waits for the card.

    It compares values, because a moving average is mostly updated through `data`.
    """

    def __init__(self, level: str) -> None:
        self._level, self._steps = level, 0
        self._checksums: dict[Tensor, int] = {}
        self._loads: Counter[Tensor] = Counter()
        self._first_edits: dict[Tensor, int] = {}
        self._samples: dict[Tensor, Tensor] = {}

    def is_due(self) -> bool:
        """Count a step, and say whether to look after it."""
        self._steps += 1
        return self._steps.bit_count() == 1 or not self._steps % _LONGEST_INTERVAL

    def changed_among(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Return those that have changed since the last look."""
        with untracked():
            now = {p: int(checksum(p)) for p in parameters if p.itemsize == 2 and not p.is_meta}
        before, self._checksums = self._checksums, now
        return [p for p, found in now.items() if before.get(p, found) != found]

    def edited_among(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Return the offloaded ones that the script has edited since the first call."""
        found = []
        for parameter in parameters:
            if (storage := storage_of(parameter)) is not None:
                edits = storage.edits - self._loads[parameter]
                if edits > self._first_edits.setdefault(parameter, edits):
                    found.append(parameter)
        return found

    def note_load(self, parameter: Tensor) -> None:
        self._loads[parameter] += 1

    def check_sharded(self, names: Mapping[Tensor, str]) -> None:
        """Raise if the script keeps editing weights that no optimizer steps."""
        for parameter, name in names.items():
            edits = shard_of(parameter).script_edits - self._loads[parameter]
            if edits - self._first_edits.setdefault(parameter, edits) >= _MOST_EDITS:
                raise ConfigError(
                    f"The script keeps updating {name}, which amp.level={self._level!r} holds in "
                    f"{parameter.dtype}. In sharding.stage 3 it has no fp32 master, so a moving "
                    "average such as an EMA teacher would stall. Use stage 1 or 2, or keep it in "
                    "fp32 by amp.custom_black_varnames."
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
