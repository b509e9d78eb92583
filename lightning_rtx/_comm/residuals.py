"""Error feedback: what rounding took from a parameter's gradient is added to its next one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor


class Residuals:
    """This rank's, by parameter. The mean over the ranks is what the optimizer is still owed.

    They are kept in the units of true gradients, so a change of loss scale does not touch them, and
    an exchange's own count only once its step is taken.
    """

    def __init__(self) -> None:
        self.kept: dict[str, Tensor] = {}
        """Flat, in the parameter's memory order, under its name."""
        self.unit = 1.0
        """What a true gradient amounts to in the buckets of the backward that is under way."""
        self._pending: dict[Tensor, tuple[str, Tensor, float]] = {}
        """The name, the new residual, and how many times the kept one was fed."""

    @torch.no_grad()
    def feed(self, named: Sequence[tuple[str, Tensor]], bucket: Tensor, residue: Tensor) -> None:
        """Add the residuals to a bucket, whose exchange will leave the new ones in `residue`."""
        sizes = [parameter.numel() * (1 + parameter.is_complex()) for _, parameter in named]
        due: dict[float, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for (name, parameter), part, new in zip(
            named, bucket.split(sizes), residue.split(sizes), strict=True
        ):
            fed = 0.0
            if parameter in self._pending:  # a second exchange in one step
                _, earlier, fed = self._pending[parameter]
                part += earlier.nan_to_num(0.0, 0.0, 0.0)
            if name in self.kept and self.kept[name].shape == part.shape:
                self.kept[name] = self.kept[name].to(part)
                due[self.unit - fed].append((part, self.kept[name]))
            self._pending[parameter] = name, new, self.unit
        for times, pairs in due.items():
            parts, kept = zip(*pairs, strict=True)
            torch._foreach_add_(parts, kept, alpha=times)

    @torch.no_grad()
    def end_step(self, parameters: Iterable[Tensor], factor: float | None) -> None:
        """`factor` turned the buckets into true gradients. None says that the step was skipped."""
        if not self._pending:
            return
        for parameter in parameters:
            found = self._pending.pop(parameter, None)
            if found and factor is not None and parameter.grad is not None:
                name, new, _ = found
                old = self.kept.get(name)  # which `feed` has moved beside the bucket, if it fits
                fits = old is not None and old.shape == new.shape
                self.kept[name] = torch.mul(new, factor, out=old if fits else None)

    def clear(self) -> None:
        self.kept, self._pending = {}, {}

    def load(self, ranks: Sequence[Mapping[str, Tensor] | None], rank: int, size: int) -> None:
        """`ranks` holds each saved rank's residuals, or None where they were not saved.

        On another world size every rank takes their mean, which keeps what is owed.
        """
        self.clear()
        if len(ranks) == size:
            self.kept = {name: values.clone() for name, values in (ranks[rank] or {}).items()}
            return
        saved = [theirs for theirs in ranks if theirs]
        for name in {name for theirs in saved for name in theirs}:
            parts = torch.stack([theirs[name].cpu() for theirs in saved if name in theirs])
            self.kept[name] = (parts.float().sum(0) / len(ranks)).to(parts.dtype)
