"""Notice what a script does to weights between steps."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from lightning_rtx._compat.autograd import is_dense, version_of
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.modules import untracked
from lightning_rtx._step.gradients import bits_of

_STEPS_PAST_US = 3
_SUMS = 1021


class ValueWatch:
    """Counts the edits through `data`, which leave no new version, by checksums of each weight.

    An edit that is undone before our next write, as when an average is swapped in, does not count.
    """

    def __init__(self) -> None:
        self._checksums: dict[Tensor, Tensor] = {}
        self._edits: Counter[Tensor] = Counter()
        self._differing: set[Tensor] = set()

    def edits_of(self, parameter: Tensor) -> int:
        """Return the count as of the last `look`."""
        return self._edits[parameter] + (parameter in self._differing)

    def recorded(self, parameter: Tensor) -> Tensor | None:
        """Return its checksums as of our last write, if it is watched."""
        return self._checksums.get(parameter)

    def look(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Bring the counts of these, or of all, up to date. The host waits for the card."""
        known = self._checksums
        chosen = list(known if parameters is None else filter(known.__contains__, parameters))
        if chosen:
            with untracked():
                before = torch.stack([known[parameter] for parameter in chosen])
                now = torch.stack(list(map(checksums, chosen))).to(before.device)
                differs = (now != before).any(dim=1).tolist()
            self._differing.difference_update(chosen)
            self._differing.update(itertools.compress(chosen, differs))

    def after_write(self, parameters: Collection[Tensor]) -> None:
        """We have changed these weights ourselves, just after a `look`. From now on, watch them."""
        self._edits.update(self._differing.intersection(parameters))
        self._differing.difference_update(parameters)
        with untracked():
            new = {p: checksums(p) for p in parameters if is_dense(p) and p.numel()}
        self._checksums.update(new)

    def close(self) -> None:
        self._edits.update(self._differing)
        self._checksums, self._differing = {}, set()


def checksums(tensor: Tensor) -> Tensor:
    """Add up the bits of every 1,021st value, from each of the first 1,021 on.

    The sums wrap round, so a single one would miss an even number of flipped signs, or two rows
    that have changed places. No usual width of a layer is a multiple of this prime.
    """
    bits = bits_of(tensor).reshape(-1)
    whole, rest = divmod(len(bits), _SUMS)
    rows = bits[: whole * _SUMS].view(whole, _SUMS)
    if rows.is_cpu:  # where torch's sum takes over twice as long
        sums = torch.from_numpy(rows.numpy().sum(axis=0, dtype=rows.numpy().dtype))
    else:
        sums = rows.sum(dim=0, dtype=bits.dtype)
    sums[:rest] += bits[whole * _SUMS :]
    return sums


class Edits:
    """Tells which parameters the script has edited since their last step, and when it last did."""

    def __init__(self) -> None:
        self.values = ValueWatch()
        self._versions: dict[Tensor, int] = {}
        self._edited_at: dict[Tensor, int] = {}
        self._moves: Counter[Tensor] = Counter()

    @property
    def version(self) -> int:
        """A number that grows with each edit."""
        return sum(map(self._version_of, self._versions))

    def _version_of(self, parameter: Tensor) -> int:
        return version_of(parameter) + self.values.edits_of(parameter)

    def among(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        versions = self._versions
        return [p for p in parameters if p in versions and versions[p] != self._version_of(p)]

    def note_edits(self, parameters: Iterable[Tensor], step: int) -> None:
        self._edited_at.update(dict.fromkeys(self.among(parameters), step))

    def was_edited_since(self, parameter: Tensor, step: int) -> bool:
        return self._edited_at.get(parameter, step - 1) >= step

    def note_versions(self, parameters: Iterable[Tensor]) -> None:
        self._versions.update((p, self._version_of(p)) for p in parameters)

    def check_not_stepped(self, named: Iterable[tuple[Tensor, str]]) -> None:
        """Raise if parameters that have gradients are being stepped out of our sight."""
        names = {parameter: name for parameter, name in named if parameter.grad is not None}
        for parameter in self.among(names):
            self._moves[parameter] += 1
            if self._moves[parameter] >= _STEPS_PAST_US:
                raise ConfigError(
                    f"The parameter '{names[parameter].partition('.')[2]}' is stepped by an "
                    "optimizer that local_steps does not see, so the workers would never exchange "
                    "it. Step the optimizer that the front end gives back, or call scaler.step."
                )
        self.note_versions(names)
