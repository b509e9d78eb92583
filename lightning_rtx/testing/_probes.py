"""Experiments on `training_step`, in one process and at fixed weights.

A loss that N cards can share is a weighted mean over samples. So it must not change when the same
batch is run again or is given twice, and that of two batches must lie where their weights put it.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import lightning.pytorch as pl
from torch import nn
from torch.utils.data import default_collate

from lightning_rtx._lightning.trial_step import training_step_of
from lightning_rtx.testing._report import Cause
from lightning_rtx.testing._run import Trial, fit, seed_all

_ROUNDING = 2e-6
"""Of an fp32 loss, as a share of it."""
_DRAWS = 4


class _Loss(NamedTuple):
    value: float
    weight: float | None


def probe(rank: int, trial: Trial, world_size: int, step: int) -> list[Cause]:
    """Train on one rank up to `step`, and try the batches that `world_size` ranks got by then."""
    prober = _Prober(trial, world_size, step)
    with contextlib.suppress(_Done):
        fit(rank, trial, prober)
    return prober.causes


class _Done(Exception):
    pass


class _Prober(pl.Callback):
    def __init__(self, trial: Trial, world_size: int, step: int) -> None:
        self.causes: list[Cause] = []
        self._dataset, self._step = trial.dataset, step
        # A gradient that went wrong shows in the loss one step later.
        steps = trial.shares(world_size)[max(0, step - 1) : step + 1].flip(0)
        self._shares: list[list[list[int]]] = steps.flatten(1, 2).tolist()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if index < self._step * trainer.accumulate_grad_batches:
            return
        self._trainer, self._module = trainer, module
        module.zero_grad()
        found = [self._randomness()]
        module.eval()  # which quiets dropout, and takes batch statistics out of the loss
        found.append(self._sum() or self._counts())
        self.causes = [cause for cause in found if cause]
        raise _Done

    def _loss(self, samples: Sequence[int], seed: int = 0) -> _Loss:
        """NaN if the model gives no loss for these samples, or cannot take so many."""
        trainer, module = self._trainer, self._module
        seed_all(seed)
        buffers = [buffer.clone() for buffer in module.buffers()]
        is_fp32 = all(parameter.itemsize >= 4 for parameter in module.parameters())
        casting = (
            contextlib.nullcontext() if is_fp32 else trainer.precision_plugin.forward_context()
        )
        try:
            batch = default_collate([self._dataset[index] for index in samples])
            batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
            batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
            with casting:
                output = training_step_of(module, trainer, batch, trainer.fit_loop.batch_idx)
            fields = output if isinstance(output, Mapping) else {"loss": output}
            count = fields.get("num_items")
            return _Loss(float(fields["loss"].detach()), None if count is None else float(count))
        except Exception:  # the user's code, on a batch that it was not written for
            return _Loss(math.nan, None)
        finally:
            for buffer, before in zip(module.buffers(), buffers, strict=False):
                buffer.data = before

    def _spread(self, samples: Sequence[int]) -> tuple[float, float]:
        values = [self._loss(samples, seed).value for seed in range(_DRAWS)]
        return min(values), max(values)

    def _randomness(self) -> Cause | None:
        low, high = self._spread(self._shares[0][0])
        if not high - low > 5 * _ROUNDING * abs(high):
            return None
        layers = list(self._dropouts())
        where = f" Dropout is active in {', '.join(layers[:3])}." if layers else ""
        return Cause(
            "randomness",
            f"With the same weights and samples, {_DRAWS} seeds give losses from {low:.6g} to "
            f"{high:.6g}.{where}",
            "This does no harm: each rank draws its own random numbers. For the comparison, set "
            "dropout to 0 and turn off noise and random augmentation.",
        )

    def _dropouts(self) -> Iterator[str]:
        for name, layer in self._module.named_modules():
            if isinstance(layer, nn.modules.dropout._DropoutNd) and layer.training and layer.p:
                yield f"'{name}'"

    def _sum(self) -> Cause | None:
        samples = self._shares[0][0]
        samples = samples[: max(2, len(samples) // 2)]  # so that three times as many still fit
        low, high = self._spread(samples)
        once, twice, thrice = (self._loss(samples * times).value for times in (1, 2, 3))
        growth, noise = twice - once, 3 * (high - low) + 20 * _ROUNDING * abs(once)
        # A loss over the pairs in a batch grows too, but not in equal steps.
        if not (abs(growth) > noise and abs(thrice - twice - growth) < 0.1 * abs(growth) + noise):
            return None
        return Cause(
            "summed_loss",
            f"The same samples, given once, twice and three times in a batch, have the losses "
            f"{once:.6g}, {twice:.6g} and {thrice:.6g}. So the loss is a sum, and the ranks' mean "
            "of it shrinks with their number.",
            "Make every term of the loss a mean over the batch, with reduction='mean'.",
        )

    def _counts(self) -> Cause | None:
        for first, *others in self._shares:
            for second in others:
                if cause := self._compare_counts(first, second):
                    return cause
        return None

    def _compare_counts(self, first: list[int], second: list[int]) -> Cause | None:
        one, other = self._loss(first), self._loss(second)
        both, uneven = (self._loss(first * times + second).value for times in (1, 2))
        gap, noise = one.value - other.value, _ROUNDING * abs(both)
        if not abs(gap) > noise:
            return None
        share = (both - other.value) / gap
        total = (one.weight or 0) + (other.weight or 0)
        used = one.weight / total if one.weight and other.weight else 0.5
        error = abs((share - used) * gap)
        if not (0 < share < 1 and error > 2 * noise):
            return None
        # Any loss lies somewhere between. Only that of a weighted mean can be foretold.
        foretold = other.value + gap * 2 * share / (1 + share)
        if not abs(uneven - foretold) < 0.01 * error + noise / 2:
            return None
        stated = (
            "num_items makes that" if total else "with no num_items, the ranks' mean makes that"
        )
        return Cause(
            "unequal_token_counts",
            f"Two ranks' batches have the losses {one.value:.6g} and {other.value:.6g}, and "
            f"together {both:.6g}. So the first holds {share:.1%} of the tokens or other items, "
            f"but {stated} {used:.1%}.",
            "Return {'loss': loss, 'num_items': n} from training_step, where n is the count that "
            "the loss is divided by.",
        )
