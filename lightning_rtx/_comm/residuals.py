"""Error feedback: what rounding took from a parameter's gradient is added to its next one."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_rtx._comm.codecs.feedback import (
    Feedback,
    from_residuals,
    residual_dtype,
    to_residuals,
)
from lightning_rtx._comm.tensors import lack_gradients

_MOST_GAIN = 4
"""The most by which a step of little weight may magnify the residuals of a heavier one."""


@dataclass(eq=False)
class _Bucket:
    """The residuals of some parameters, end to end. An exchange overwrites them.

    A step's end only notes what is to be undone, since an exchange may still be running then.
    """

    names: Sequence[str]
    sizes: list[int]
    ids: list[int]
    values: Tensor
    backup: Tensor | None = None
    """The values that the `pending` and `undone` parameters had after their last step."""
    pending: set[int] = field(default_factory=set)
    """The ids of those that were exchanged, and whose step has not ended."""
    undone: set[int] = field(default_factory=set)
    spare: Tensor | None = None
    """On the CPU, the last backup's memory. New memory would cost more than the codec."""

    def back_up(self) -> None:
        if self.backup is None:
            self.backup = (
                self.values.clone() if self.spare is None else self.spare.copy_(self.values)
            )

    def drop_backup(self) -> None:
        if self.backup is not None and self.backup.is_cpu:
            self.spare = self.backup
        self.backup = None

    def parts(self) -> Iterator[tuple[str, int, Tensor, Tensor]]:
        """Give each parameter's name, id, values and backup."""
        backup = self.values if self.backup is None else self.backup
        values, backups = self.values.split(self.sizes), backup.split(self.sizes)
        return zip(self.names, self.ids, values, backups, strict=True)

    def settle(self) -> None:
        """Undo what is to be undone, and bring the backup of the others up to date."""
        if self.backup is not None and len(self.undone) == len(self.ids):
            self.values, self.backup = self.backup, self.values
        elif self.backup is not None and len(self.pending) < len(self.ids):
            for _, key, values, backup in self.parts():
                if key in self.undone:
                    values.copy_(backup)
                elif key not in self.pending:
                    backup.copy_(values)
        self.undone = set()
        if not self.pending:
            self.drop_backup()


class Residuals:
    """Holds this rank's rounding error for each parameter, until the next gradient carries it.

    They are in the units of the weighted sum of a step's gradients, which a backward knows and the
    loss scale does not touch. The errors of an exchange count only if its step is taken.
    """

    def __init__(self) -> None:
        self._multiplier = self._gain = self._estimate = 1.0
        self.clear()

    def clear(self) -> None:
        self.factor = 1.0
        """What has turned the latest step's weighted sum into its true gradient."""
        self._is_in_use = False
        self._buckets: dict[str, _Bucket] = {}
        self._pending: set[_Bucket] = set()
        self._loaded: dict[str, Tensor] = {}
        self._loaded_factor: float | None = None
        """It is set if the loaded residuals were those of steps with another weight."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy is outside the run, and starts without residuals."""
        Residuals.__init__(self)

    def __bool__(self) -> bool:
        """All ranks give the same answer, also one that holds none yet, since a save gathers."""
        return self._is_in_use

    def begin_backward(self, multiplier: float, factor: float | None) -> None:
        """State the units of the coming backward.

        Args:
            multiplier: What turns its buckets into the weighted sum.
            factor: This rank's estimate of the step's `factor`, if it has any weight to go by.
        """
        self._multiplier, self._gain, self._estimate = multiplier, 1.0, factor or self.factor
        if not self._pending:
            self._gain = min(_MOST_GAIN * self.factor / factor, 1.0) if factor else 0.0

    def for_exchange(
        self, names: Sequence[str], parameters: Sequence[Tensor], flat: Tensor, decay: float
    ) -> Feedback:
        """Give the residuals for the gradients in `flat`. No earlier exchange of those may run.

        If this runs out of memory, it may be repeated.
        """
        self._is_in_use, bucket = True, self._buckets.get(names[0])
        with torch.inference_mode():
            if bucket is None or bucket.names != names or not _fits(bucket.values, flat):
                bucket = self._regroup(names, parameters, flat)
            bucket.settle()
            bucket.back_up()
        bucket.ids = list(map(id, parameters))
        bucket.pending = set(bucket.ids)
        self._pending.add(bucket)
        return Feedback(bucket.values, decay * self._gain / self._multiplier, self._multiplier)

    def for_zeros(self, flat: Tensor) -> Feedback:
        """Give residuals to throw away, for an exchange to which this rank adds no gradient."""
        self._is_in_use = True
        return Feedback(torch.zeros_like(flat, dtype=residual_dtype(flat.dtype)), 0.0, 1.0)

    def _regroup(self, names: Sequence[str], parameters: Sequence[Tensor], flat: Tensor) -> _Bucket:
        """Move these parameters' residuals out of their former buckets, and into a new one."""
        for name in names:
            if name in self._buckets and len(self._buckets[name].names) > 1:
                self._dissolve(self._buckets[name])
        sizes = [parameter.numel() * (1 + parameter.is_complex()) for parameter in parameters]
        dtype = residual_dtype(flat.dtype)
        values, backups = (flat.new_zeros(len(flat), dtype=dtype) for _ in range(2))
        new = _Bucket(names, sizes, list(map(id, parameters)), values, backups)
        for name, _, *targets in new.parts():
            sources = [self._loaded_for(name, self._estimate) if name in self._loaded else None] * 2
            if old := self._buckets.get(name):
                old.settle()
                sources = [old.values, old.values if old.backup is None else old.backup]
            for source, target in zip(sources, targets, strict=True):
                if source is not None and source.shape == target.shape:
                    target.copy_(_converted(source, dtype), non_blocking=True)
        for name in names:
            self._loaded.pop(name, None)
            self._pending -= {self._buckets.get(name)}
            self._buckets[name] = new
        new.pending = set(new.ids)
        return new

    def _loaded_for(self, name: str, factor: float) -> Tensor:
        """Copy a loaded residual, in the units of a step that has this factor."""
        if self._loaded_factor is None:
            return self._loaded[name].clone()
        return self._loaded[name].float() * (self._loaded_factor / factor)

    def _dissolve(self, bucket: _Bucket) -> None:
        """Give each parameter a bucket of its own, so that none keeps the others' memory alive."""
        bucket.settle()
        singles = {}
        for name, key, values, backup in bucket.parts():
            single = singles[name] = _Bucket([name], [len(values)], [key], values.clone())
            if key in bucket.pending:
                single.backup, single.pending = backup.clone(), {key}
        self._buckets |= singles
        self._pending.discard(bucket)
        self._pending.update(single for single in singles.values() if single.pending)

    def end_step(self, parameters: Iterable[Tensor], factor: float | None) -> None:
        """Keep the pending residuals, or undo them if `factor` is None: the step was skipped."""
        if not self._pending:
            return
        parameters = list(parameters)
        ended = undone = set(map(id, parameters))
        if factor is not None:
            self.factor = factor
            undone = set(map(id, itertools.compress(parameters, lack_gradients(parameters))))
        for bucket in self._pending:
            bucket.undone |= bucket.pending & undone
            bucket.pending -= ended
            if not (bucket.pending or bucket.undone):
                bucket.drop_backup()
        self._pending = {bucket for bucket in self._pending if bucket.pending}

    def discard(self, parameters: Iterable[Tensor]) -> None:
        """Undo what is pending for zeroed gradients. Their next exchange is fed anew."""
        self.end_step(parameters, None)

    def on_host(self) -> dict[str, Tensor]:
        """Copy each residual as its last step has left it, flat and in its memory order."""
        found = {name: self._loaded_for(name, self.factor) for name in self._loaded}
        for bucket in dict.fromkeys(self._buckets.values()):
            unsettled = bucket.pending | bucket.undone
            for name, key, values, backup in bucket.parts():
                kept = backup if key in unsettled else values
                found[name] = from_residuals(kept.to("cpu", copy=True))
        return found

    def load(
        self,
        ranks: Sequence[Mapping[str, Tensor] | None],
        factor: float | None,
        rank: int,
        size: int,
    ) -> None:
        """Restore the residuals. `ranks` holds each saved rank's, or None where none were saved.

        Without a `factor`, they are in the units of true gradients. On another world size every
        rank takes their mean, so the optimizer sees the same sum.
        """
        self.clear()
        self._is_in_use, self.factor = True, factor or 1.0
        self._loaded_factor = None if factor and len(ranks) == size else self.factor
        if len(ranks) == size:
            self._loaded = {k: v.to("cpu", copy=True) for k, v in (ranks[rank] or {}).items()}
            return
        saved = [theirs for theirs in ranks if theirs]
        for name in {name for theirs in saved for name in theirs}:
            parts = (theirs[name].cpu().float() for theirs in saved if name in theirs)
            self._loaded[name] = sum(parts, torch.zeros((), device="cpu")) / len(ranks)


def _fits(residuals: Tensor, flat: Tensor) -> bool:
    has_place = (residuals.shape, residuals.device) == (flat.shape, flat.device)
    return has_place and residuals.dtype == residual_dtype(flat.dtype)


def _converted(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values` are residuals in any format, or floats from a checkpoint."""
    return values if values.dtype == dtype else to_residuals(from_residuals(values), dtype)
