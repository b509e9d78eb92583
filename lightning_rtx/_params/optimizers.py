"""Which optimizers can step on masters or on shards of the parameters."""

import contextlib
import copy
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer, SparseAdam

from lightning_rtx._compat.autograd import step_hooks
from lightning_rtx._compat.modules import tensors_in
from lightning_rtx._errors import ConfigError
from lightning_rtx._step.optimizers import is_from_torch

_NEED_FULL_TENSORS = ("Adafactor", "Muon", "SparseAdam")
_BY_TENSOR = "its update of a row depends on the rest of the tensor"
_ROWS, _STEPS = 64, 4


def clone_optimizer(optimizer: Optimizer, parameters: Mapping[Tensor, Tensor]) -> Optimizer:
    """Copy an optimizer onto the parameters' counterparts, without its hooks or its scheduler."""
    twin = object.__new__(type(optimizer))
    own = {
        name: value
        for name, value in vars(optimizer).items()
        if not (name.endswith("_hooks") or inspect.isfunction(getattr(type(twin), name, None)))
    }
    vars(twin).update({name: copy.copy(value) for name, value in own.items()})
    groups = [
        copy.deepcopy({key: value for key, value in group.items() if key != "params"})
        | {"params": [parameters[p] for p in group["params"] if p in parameters]}
        for group in optimizer.param_groups
    ]
    state = {parameters[p]: copy.deepcopy(s) for p, s in optimizer.state.items() if p in parameters}
    Optimizer.__setstate__(twin, {"param_groups": groups, "state": defaultdict(dict, state)})
    return twin


def check_masters_supported(optimizer: Optimizer, setting: str) -> None:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if isinstance(optimizer, LBFGS) or (closure and closure.default is closure.empty):
        raise _unsupported(optimizer, setting, "it evaluates the model again within its step")
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        raise _unsupported(
            optimizer, setting, "it wraps another optimizer, whose state is out of reach"
        )


def check_shardable(optimizer: Optimizer, stage: int, device: torch.device) -> bool:
    """Raise unless each of its parameter groups steps alike on shards that lie on `device`.

    Returns whether the rank that steps a parameter needs all of its rows.
    """
    setting = f"sharding.stage={stage}"
    check_masters_supported(optimizer, setting)
    needs_whole = is_from_torch(optimizer) and type(optimizer).__name__ in _NEED_FULL_TENSORS
    for group in [] if is_from_torch(optimizer) else _distinct_groups(optimizer):
        trial = functools.partial(_trial, optimizer, group, device, setting)
        unsharded, _ = trial([[0, 1]], 1)
        if not unsharded.allclose(trial([[0], [1]], 1)[0], rtol=1e-4, atol=1e-9):
            raise _unsupported(
                optimizer, setting, "its update of a parameter depends on the others"
            )
        if stage > 1 and not unsharded.allclose(trial([[0, 1]], 2)[0], rtol=1e-4, atol=1e-9):
            needs_whole = True
    if needs_whole and stage == 3:
        raise _unsupported(optimizer, setting, f"{_BY_TENSOR}. Stages 1 and 2 keep tensors whole")
    return needs_whole and stage == 2


def check_not_cut(optimizer: Optimizer, is_cut: Callable[[Tensor], bool]) -> None:
    """Raise if an optimizer that needs whole parameters comes after one that had them cut."""
    if any(is_cut(parameter) for group in optimizer.param_groups for parameter in group["params"]):
        reason = f"{_BY_TENSOR}, and its parameters have been cut by rows for an earlier optimizer"
        raise _unsupported(optimizer, "sharding.stage=2", reason)


def state_per_value(optimizer: Optimizer, device: torch.device, setting: str) -> float:
    """Measure how many times its parameters' size the state is. Raise if it cannot step there."""
    groups = _distinct_groups(optimizer)
    return max((_trial(optimizer, g, device, setting, [[0, 1]], 1)[1] for g in groups), default=0)


def _distinct_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Leave out those that differ from another only in numbers, such as a rate for each layer."""

    def kind(group: dict[str, Any]) -> str:
        options = {k: bool(v) if isinstance(v, float) else v for k, v in group.items()}
        return repr(options | {"params": _has_matrices(group), "param_names": None})

    return list(
        {kind(group): group for group in optimizer.param_groups if group["params"]}.values()
    )


def _has_matrices(group: Mapping[str, Any]) -> bool:
    return any(parameter.dim() > 1 for parameter in group["params"])


def _trial(
    optimizer: Optimizer,
    group: Mapping[str, Any],
    device: torch.device,
    setting: str,
    owners: list[list[int]],
    cuts: int,
) -> tuple[Tensor, float]:
    """Measure how far a group moves two tensors, if each list of `owners` has a copy to itself.

    The second result is the size of the state, over that of the tensors.
    """
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(0, -2, 2 * _ROWS, device="cpu").view(2, _ROWS, 1)
    drawn = torch.randn(1 + _STEPS, 2, _ROWS, 2 * _ROWS, generator=generator, device="cpu") * sizes
    start, *gradients = (drawn if _has_matrices(group) else drawn.flatten(2)).to(device)
    values, options = start.clone(), copy.deepcopy({**group, "params": [], "param_names": []})
    del options["param_names"]
    if options.get("lr") is not None:  # a warm-up may start at zero
        options["lr"] = 0.1
    for owned in owners:
        twin = clone_optimizer(optimizer, {})
        parts = [nn.Parameter(part) for index in owned for part in values[index].chunk(cuts)]
        twin.param_groups = [copy.deepcopy(options) | {"params": parts}]
        try:
            _step_twin(
                twin, parts, ([p for i in owned for p in g[i].chunk(cuts)] for g in gradients)
            )
        except Exception as error:  # anybody's code, on tensors of our own and with no collective
            reason = f"a trial on small tensors on {device.type} raised {error!r}"
            raise _unsupported(optimizer, setting, reason) from error
        state = tensors_in(list(twin.state.values()))
        if cuts > 1 and {each.shape for each in state} - {parts[0].shape, (), (1,)}:
            return start * torch.nan, 0  # such state cannot be cut by rows
    return values - start, sum(each.nbytes for each in state) / sum(each.nbytes for each in parts)


def _step_twin(twin: Any, parts: Sequence[Tensor], steps: Iterable[Sequence[Tensor]]) -> None:
    if hasattr(twin, "train"):  # a schedule-free optimizer refuses to step before that
        twin.train()
    device = parts[0].device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), without_step_hooks(twin):
        for gradients in steps:
            for part, gradient in zip(parts, gradients, strict=True):
                part.grad = (
                    gradient.to_sparse(1) if isinstance(twin, SparseAdam) else gradient.clone()
                )
            twin.step()


@contextlib.contextmanager
def without_step_hooks(optimizer: Optimizer) -> Iterator[None]:
    """Keep the optimizer's own hooks and the global ones from running in its `step`."""
    tables = step_hooks(optimizer)
    hooks = [table.copy() for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, own in zip(tables, hooks, strict=True):
            table.update(own)


def _unsupported(optimizer: Optimizer, setting: str, reason: str) -> ConfigError:
    return ConfigError(
        f"{type(optimizer).__name__} cannot be used with {setting}: {reason}. Choose another "
        "optimizer, such as AdamW, or change that setting."
    )
