"""Which optimizers can step on masters or on shards of the parameters."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from lightning_rtx._compat.autograd import has_step_hooks
from lightning_rtx._errors import ConfigError

_NEED_FULL_TENSORS = ("Adafactor", "Muon", "SparseAdam")
_ROWS, _STEPS = 64, 4


def _is_from_torch(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def can_step_in_pieces(optimizer: Optimizer) -> bool:
    """Whether a step may be several calls, each on some of the parameters, without harm."""
    return _is_from_torch(optimizer) and not has_step_hooks(optimizer)


def clone_optimizer(optimizer: Optimizer, parameters: Mapping[Tensor, Tensor]) -> Optimizer:
    """Copy an optimizer onto the parameters' counterparts, without its hooks or its scheduler."""
    twin = object.__new__(type(optimizer))
    own = {k: v for k, v in vars(optimizer).items() if k != "step" and not k.endswith("_hooks")}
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


def check_shardable(optimizer: Optimizer, stage: int, *, in_pieces: bool) -> None:
    """Raise unless it steps alike on shards. With `in_pieces`, a step will be several calls."""
    setting = f"sharding.stage={stage}"
    check_masters_supported(optimizer, setting)
    by_tensor = "its update of a row depends on the rest of the tensor. Stage 1 keeps tensors whole"
    if _is_from_torch(optimizer):
        if stage > 1 and type(optimizer).__name__ in _NEED_FULL_TENSORS:
            raise _unsupported(optimizer, setting, by_tensor)
        return
    if in_pieces:
        reason = "stage 1 then steps in pieces, which only torch's optimizers are known to bear"
        raise _unsupported(optimizer, "sharding.enable_overlap", reason)
    try:
        unsharded = _trial(optimizer, [[0, 1]], 1)
        by_owner = _trial(optimizer, [[0], [1]], 1)
        by_rows = _trial(optimizer, [[0, 1]], 2) if stage > 1 else unsharded
    except Exception as error:  # anybody's code, on tensors of our own and with no collective
        reason = f"a trial on small tensors, to see whether it can be sharded, raised {error!r}"
        raise _unsupported(optimizer, setting, reason) from error
    if not unsharded.allclose(by_owner, rtol=1e-4, atol=1e-9):
        raise _unsupported(optimizer, setting, "its update of a parameter depends on the others")
    if not unsharded.allclose(by_rows, rtol=1e-4, atol=1e-9):
        raise _unsupported(optimizer, setting, by_tensor)


def _trial(optimizer: Optimizer, owners: list[list[int]], cuts: int) -> Tensor:
    """Measure how far it moves two matrices, if each list of `owners` has a copy to itself."""
    device = optimizer.param_groups[0]["params"][0].device
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(0, -2, 2 * _ROWS, device="cpu").view(2, _ROWS, 1)
    start, *gradients = (
        torch.randn(1 + _STEPS, 2, _ROWS, 2 * _ROWS, generator=generator, device="cpu") * sizes
    ).to(device)
    values = start.clone()
    for owned in owners:
        twin = clone_optimizer(optimizer, {})
        parts = [nn.Parameter(part) for index in owned for part in values[index].chunk(cuts)]
        twin.param_groups = [twin.param_groups[0] | {"params": parts}]
        if twin.param_groups[0].get("lr") is not None:  # a warm-up may start at zero
            twin.param_groups[0]["lr"] = 0.1
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for gradient in gradients:
                pieces = (piece for index in owned for piece in gradient[index].chunk(cuts))
                for part, piece in zip(parts, pieces, strict=True):
                    part.grad = piece.clone()
                twin.step()
        shapes = {v.shape for s in twin.state.values() for v in s.values() if isinstance(v, Tensor)}
        if cuts > 1 and shapes - {parts[0].shape, (), (1,)}:
            return start * torch.nan  # such state cannot be cut by rows
    return values - start


def _unsupported(optimizer: Optimizer, setting: str, reason: str) -> ConfigError:
    return ConfigError(
        f"{type(optimizer).__name__} cannot be used with {setting}: {reason}. Choose another "
        "optimizer, such as AdamW, or change that setting."
    )
