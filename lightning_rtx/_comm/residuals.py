"""Error feedback: what rounding took from a parameter's gradient is added to its next one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rtx._compat.autograd import foreach


class _Pending(NamedTuple):
    """The residual that an exchange has left, which counts only if its step is taken."""

    name: str
    residual: Tensor
    times_fed: float
    """The multiple of the kept residual that the gradient now contains."""
    multiplier: float


class Residuals:
    """Holds this rank's rounding error for each parameter, until the next gradient carries it.

    They are kept in the units of true gradients, so a change of loss scale does not touch them.
    The errors of an exchange are pending until its step is taken.
    """

    def __init__(self) -> None:
        self.kept: dict[str, Tensor] = {}
        """Each residual under its parameter's name. It is flat, in the parameter's memory order."""
        self._unit = self._multiplier = 1.0
        self._pending: dict[Tensor, _Pending] = {}

    def begin_backward(self, unit: float, multiplier: float) -> None:
        """State the units of the coming backward.

        Args:
            unit: What a true gradient of 1 amounts to in its buckets.
            multiplier: The backward's gradient multiplier, which `end_step` applies to its errors.
        """
        self._unit, self._multiplier = unit, multiplier

    @torch.no_grad()
    def feed(self, named: Sequence[tuple[str, Tensor]], bucket: Tensor, residue: Tensor) -> None:
        """Add the residuals to a bucket, whose exchange will leave the new ones in `residue`."""
        for name, _ in named:  # first, so that running out of memory leaves the bucket as it was
            if name in self.kept:
                self.kept[name] = self.kept[name].to(bucket)
        sizes = [parameter.numel() * (1 + parameter.is_complex()) for _, parameter in named]
        due: dict[float, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for (name, parameter), part, new in zip(
            named, bucket.split(sizes), residue.split(sizes), strict=True
        ):
            fed = 0.0
            if parameter in self._pending:  # a second exchange in one step
                _, earlier, fed, _ = self._pending[parameter]
                part += earlier.nan_to_num_(0.0, 0.0, 0.0)
            if name in self.kept and self.kept[name].shape == part.shape:
                due[self._unit - fed].append((part, self.kept[name]))
            self._pending[parameter] = _Pending(name, new, self._unit, self._multiplier)
        for times, pairs in due.items():
            parts, kept = zip(*pairs, strict=True)
            foreach("add_", parts, kept, alpha=times)

    @torch.no_grad()
    def end_step(self, parameters: Iterable[Tensor], factor: float | None) -> None:
        """Keep the pending residuals, or drop them if `factor` is None: the step was skipped.

        The backward's multiplier times `factor` is what turned the buckets into true gradients.
        """
        if not self._pending:
            return
        for parameter in parameters:
            found = self._pending.pop(parameter, None)
            if found and factor is not None and parameter.grad is not None:
                name, new, _, multiplier = found
                old = self.kept.get(name)  # which `feed` has moved beside the bucket, if it fits
                fits = old is not None and old.shape == new.shape
                kept = torch.mul(new, multiplier * factor, out=old if fits else None)
                self.kept[name] = kept.nan_to_num_(0.0, 0.0, 0.0)  # which the user may have mended

    def discard(self, parameters: Iterable[Tensor]) -> None:
        """Forget what is pending for zeroed gradients. Their next exchange is fed anew."""
        self.end_step(parameters, None)

    def clear(self) -> None:
        self.kept, self._pending = {}, {}

    def load(self, ranks: Sequence[Mapping[str, Tensor] | None], rank: int, size: int) -> None:
        """Restore the residuals. `ranks` holds each saved rank's, or None where none were saved.

        On another world size every rank takes their mean, so the optimizer sees the same sum.
        """
        self.clear()
        if len(ranks) == size:
            self.kept = {name: values.clone() for name, values in (ranks[rank] or {}).items()}
            return
        saved = [theirs for theirs in ranks if theirs]
        for name in {name for theirs in saved for name in theirs}:
            parts = torch.stack([theirs[name].cpu() for theirs in saved if name in theirs])
            self.kept[name] = (parts.float().sum(0) / len(ranks)).to(parts.dtype)
