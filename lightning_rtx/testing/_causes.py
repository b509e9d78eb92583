"""Find why the losses on one rank and on several differ.

Some causes show in the records of the two runs. The others need experiments on `training_step`, in
one process and at fixed weights. These rest on one fact: a loss that N cards can share is a
weighted mean over samples. So it must not change when the same batch is run again or is given
twice, and the loss of two batches together must lie where their weights put it.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import lightning.pytorch as pl
from torch import Tensor
from torch.utils.data import default_collate

from lightning_rtx._compat.lightning import before_transfer
from lightning_rtx._compat.lightning_loops import training_step_of
from lightning_rtx._compat.modules import dropout_rate
from lightning_rtx.testing._run import Run, Trial, fit, seed_all

_GRADIENT_ROUNDING, _HALF_GRADIENT_ROUNDING = 1e-4, 5e-2
"""The relative difference between two gradients that rounding can explain."""
_LOSS_ROUNDING = 2e-6
"""The relative difference between two fp32 losses that rounding can explain."""
_DRAWS = 4


class Cause(NamedTuple):
    """One reason why the losses differ, with the evidence for it and a way to remove it."""

    code: str
    evidence: str
    fix: str


Cause.__module__ = "lightning_rtx.testing"


class Difference(NamedTuple):
    """A parameter whose gradient differs between the runs, by `share` of its norm."""

    parameter: str
    step: int
    share: float


def recorded(single: Run, multi: Run, ranks: int, step: int) -> list[Cause]:
    """Give the causes that the two runs' records show to have acted by `step`."""
    finders = _initial_weights, _batch_norm, _learning_rate, _skipped_step
    return [cause for find in finders if (cause := find(single, multi, ranks, step))]


def _distance(first: Tensor | None, second: Tensor | None) -> float:
    """Give the distance between two tensors, relative to the larger norm.

    If one is missing or has another shape, the distance is 1, unless all values are zero.
    """
    if first is None or second is None or first.shape != second.shape:
        return float(any(each is not None and each.any() for each in (first, second)))
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    return float((first - second).norm() / max(first.norm(), second.norm(), 1e-300))


def _distances(first: dict[str, Tensor], second: dict[str, Tensor]) -> Iterator[tuple[str, float]]:
    return ((name, _distance(first.get(name), second.get(name))) for name in first | second)


def _initial_weights(single: Run, multi: Run, ranks: int, _: int) -> Cause | None:
    names = [name for name, distance in _distances(single.start, multi.start) if distance > 1e-6]
    if not names:
        return None
    return Cause(
        "initial_weights",
        f"From the same seed, {len(names)} of {len(single.start)} tensors start with other values "
        f"on {ranks} ranks than on one. The first is '{names[0]}'.",
        "Draw the initial weights from the global generators alone, and not from the clock, a "
        "generator without a seed, the rank or the world size.",
    )


def _batch_norm(single: Run, multi: Run, ranks: int, _: int) -> Cause | None:
    if not multi.batch_means:
        return None
    name, distance = max(_distances(single.batch_means, multi.batch_means), key=lambda x: x[1])
    if distance < 1e-6:
        return None
    return Cause(
        "batchnorm",
        f"{len(multi.batch_means)} BatchNorm layer(s) normalise by each rank's own samples. In "
        f"'{name}', the first rank's mean is {distance:.1%} away from that of the whole batch.",
        "Pass sync_batchnorm=True to the Trainer, which needs CUDA. Or use GroupNorm or LayerNorm.",
    )


def _learning_rate(single: Run, multi: Run, ranks: int, last: int) -> Cause | None:
    # A skip holds the scheduler, so the rates after one are its effect.
    for step in range(min([last, *single.skipped ^ multi.skipped]) + 1):
        for one, many in zip(single.rates[step], multi.rates[step], strict=False):
            if not math.isclose(one, many, rel_tol=1e-6):
                return Cause(
                    "learning_rate",
                    f"At step {step} the learning rate is {one:g} on one rank and {many:g} on "
                    f"{ranks}, for the same global batch.",
                    "Derive the learning rate and its schedule from the global batch and from "
                    "optimizer steps, and not from the world size.",
                )
    return None


def _skipped_step(single: Run, multi: Run, ranks: int, last: int) -> Cause | None:
    for step in sorted(single.skipped | multi.skipped):
        runs = [(single, "on one rank"), (multi, f"on {ranks} ranks")]
        where = [place for run, place in runs if step in run.skipped]
        is_bad = not math.isfinite(single.losses[step] + multi.losses[step])
        if step > last or (len(where) == 2 and not is_bad):
            continue
        if is_bad:
            why, fix = (
                "its loss was not finite",
                (
                    "Look at that step's samples, and at a rank's share of them. For a share with "
                    "nothing to learn from, return None or give it the weight 0."
                ),
            )
        else:
            why, fix = (
                "its gradient overflowed, or it weighed nothing",
                (
                    "In fp16, lower amp.init_loss_scaling or use bf16. Otherwise, look for an op "
                    "whose gradient is infinite at that step."
                ),
            )
        return Cause("skipped_step", f"Step {step} was skipped {' and '.join(where)}: {why}.", fix)
    return None


def compression(codec: str, step: int, gap: float, exact_gap: float) -> Cause:
    """Describe a gap between the losses that a rerun with the exact ring has closed."""
    codec = "int8" if codec == "auto" else codec
    finer = {"int2": "int4", "int4": "int8", "int8": "fp16"}.get(codec)
    finer = f"'{finer}' or 'none'" if finer else "'none'"
    return Cause(
        "compression",
        f"At step {step} the losses differ by {gap:.3g} with {codec}, and by {exact_gap:.3g} in a "
        "rerun with the exact ring.",
        f"Set ring.compression to {finer}. Or allow a larger delta, if the two curves end alike.",
    )


def local_steps(every: int, step: int, gap: float, plain_gap: float) -> Cause:
    """Describe a gap between the losses that a rerun without local steps has closed."""
    return Cause(
        "local_steps",
        f"The workers train apart, and exchange each weight every {every} steps. At step {step} "
        f"the losses differ by {gap:.3g}, and by {plain_gap:.3g} in a rerun without that.",
        "Local steps are another algorithm, whose losses never match one rank's. Compare the "
        "held-out loss at the end of a long run, or turn local_steps off.",
    )


def first_difference(single: Run, multi: Run) -> Difference | None:
    """Find the earliest step in which a gradient differs, and the first such parameter."""
    for step, ones in sorted(single.gradients.items()):
        manys = multi.gradients.get(step, {})
        largest = max((float(each.norm()) for each in ones.values()), default=0.0)
        rounding = _HALF_GRADIENT_ROUNDING if single.is_half else _GRADIENT_ROUNDING
        for name, distance in _distances(ones, manys):
            # A gradient that is zero in truth is all rounding.
            size = max(float(each[name].norm()) for each in (ones, manys) if name in each)
            if distance > rounding and distance * size > rounding * largest / 100:
                return Difference(name, step, distance)
    return None


class _Loss(NamedTuple):
    """What `training_step` returned: the loss, and its `num_items` if it gave one."""

    value: float
    weight: float | None


def probe(rank: int, trial: Trial, world_size: int, step: int) -> list[Cause]:
    """Train on one rank up to `step`, and try the batches that `world_size` ranks got by then."""
    prober = _Prober(trial, world_size, step)
    with contextlib.suppress(_Done):
        fit(rank, trial, prober)
    return prober.causes


class _Done(Exception):
    """Ends the fit once the experiments are over."""


class _Prober(pl.Callback):
    """Stops training at the divergent step, and calls `training_step` on batches of its own."""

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
        """Run `training_step` on these samples. The loss is NaN if it gives none, or raises."""
        trainer, module = self._trainer, self._module
        seed_all(seed)
        buffers = [buffer.clone() for buffer in module.buffers()]
        is_fp32 = all(parameter.itemsize >= 4 for parameter in module.parameters())
        casting = (
            contextlib.nullcontext() if is_fp32 else trainer.precision_plugin.forward_context()
        )
        try:
            batch = default_collate([self._dataset[index] for index in samples])
            batch = before_transfer(module)(trainer.precision_plugin.convert_input(batch))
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
        if not high - low > 5 * _LOSS_ROUNDING * abs(high):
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
            if layer.training and dropout_rate(layer):
                yield f"'{name}'"

    def _sum(self) -> Cause | None:
        samples = self._shares[0][0]
        samples = samples[: max(2, len(samples) // 2)]  # so that three times as many still fit
        low, high = self._spread(samples)
        once, twice, thrice = (self._loss(samples * times).value for times in (1, 2, 3))
        growth, noise = twice - once, 3 * (high - low) + 20 * _LOSS_ROUNDING * abs(once)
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
        gap, noise = one.value - other.value, _LOSS_ROUNDING * abs(both)
        if not abs(gap) > noise:
            return None
        share = (both - other.value) / gap
        total = (one.weight or 0) + (other.weight or 0)
        used = one.weight / total if one.weight and other.weight else 0.5
        error = abs((share - used) * gap)
        if not (0 < share < 1 and error > 2 * noise):
            return None
        # Any joint loss lies between the two. Only a weighted mean predicts an uneven mix too.
        predicted = other.value + gap * 2 * share / (1 + share)
        if not abs(uneven - predicted) < 0.01 * error + noise / 2:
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
