"""The causes that two runs' records show."""

import math
from collections.abc import Iterator

from torch import Tensor

from lightning_rtx.testing._report import Cause, Difference
from lightning_rtx.testing._run import Run

_ROUNDING, _HALF_ROUNDING = 1e-4, 5e-2
"""Of a gradient, as a share of it."""


def recorded(single: Run, multi: Run, ranks: int, step: int) -> list[Cause]:
    """Those that had acted by `step`."""
    finders = _initial_weights, _batch_norm, _learning_rate, _skipped_step
    return [cause for find in finders if (cause := find(single, multi, ranks, step))]


def _distance(first: Tensor | None, second: Tensor | None) -> float:
    """As a share of the larger. What is missing or of another shape is wholly different."""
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
    finer = {"int4": "'int8' or 'none'", "int8": "'fp16' or 'none'"}.get(codec, "'none'")
    return Cause(
        "compression",
        f"At step {step} the losses differ by {gap:.3g} with {codec}, and by {exact_gap:.3g} in a "
        "rerun with the exact ring.",
        f"Set ring.compression to {finer}. Or allow a larger delta, if the two curves end alike.",
    )


def first_difference(single: Run, multi: Run) -> Difference | None:
    """In the earliest step with one, the first parameter in the model's order."""
    for step, ones in sorted(single.gradients.items()):
        manys = multi.gradients.get(step, {})
        largest = max((float(each.norm()) for each in ones.values()), default=0.0)
        rounding = _HALF_ROUNDING if single.is_half else _ROUNDING
        for name, distance in _distances(ones, manys):
            # A gradient that is zero in truth is all rounding.
            size = max(float(each[name].norm()) for each in (ones, manys) if name in each)
            if distance > rounding and distance * size > rounding * largest / 100:
                return Difference(name, step, distance)
    return None
