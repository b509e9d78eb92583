"""Train a copy of the model on its first batch, with one candidate's settings, and time it."""

import contextlib
import copy
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map

from lightning_rtx._config import RTXConfig
from lightning_rtx._errors import ConfigError
from lightning_rtx._loop.driver import Driver
from lightning_rtx._loop.handle import LazyDDP
from lightning_rtx._params import optimizers
from lightning_rtx._step.counts import Reduction
from lightning_rtx._step.scaler import LossScaler
from lightning_rtx._transforms.amp import Amp
from lightning_rtx._transforms.run import World

_WARM_UP = 2  # DDP rebuilds its buckets in the second step


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    optimizers: Sequence[Optimizer]
    call: Callable[..., Any]
    """Takes a copy of the model, and the batch. Gives a loss, or outputs to make one of."""
    batch: tuple[Sequence[Any], Mapping[str, Any]]
    accumulation: int
    ddp_kwargs: Mapping[str, Any]
    amp: Amp
    world: World
    shared: Sequence[object] = field(default=())
    """What the model refers to, and a copy may share."""


class _Called(nn.Module):
    """Puts the subject's call inside DDP's forward."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self._call = model, call

    def forward(self, *args: Any, **kwargs: Any) -> Tensor | None:
        found = tree_leaves(self._call(self.model, *args, **kwargs))
        outputs = [each for each in found if isinstance(each, Tensor) and each.requires_grad]
        if not outputs:  # a batch that the model leaves out, while other ranks wait in backward
            outputs = [
                p * 0
                for p in self.model.parameters()
                if type(p) is nn.Parameter and p.requires_grad
            ]
        return torch.stack([each.float().mean() for each in outputs]).sum() if outputs else None


def time_steps(subject: Subject, config: RTXConfig) -> list[float]:
    """Seconds for each step up to `profile_end_step`, on the slowest rank."""
    world, steps = subject.world, _WARM_UP + config.tuning.profile_end_step
    model, stepped = _copy(subject)
    driver = Driver(LossScaler(enable=False))  # with a scale, early steps would be skipped
    transforms = driver.transforms
    transforms.amp = Amp(subject.amp.config, subject.amp.precision)
    driver.start(config, dist.get_rank(), world)
    handle = LazyDDP(_Called(model, subject.call))
    mixed = transforms.amp.dtype
    finish = torch.cuda.synchronize if world.device.type == "cuda" else lambda _: None
    seconds = []
    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for parameter in subject.model.parameters():
            if parameter.requires_grad:
                stack.enter_context(parameter.register_hook(_refuse_original))
        transforms.convert(model, others=[subject.model])
        stack.enter_context(driver.open_ring() or contextlib.nullcontext())
        driver.distribute(model, handle, subject.ddp_kwargs)
        for optimizer in stepped:
            driver.add_optimizer(optimizer)
        for _ in range(steps):
            dist.barrier()
            started = time.perf_counter()
            for index in range(subject.accumulation):
                args, kwargs = tree_map(_fresh, subject.batch)
                handle.require_backward_grad_sync = index == subject.accumulation - 1
                autocast = torch.autocast(world.device.type, mixed, mixed is not None)
                with transforms.casting(autocast, world.device.type), transforms.calling(model):
                    loss = handle(*args, **kwargs)
                driver.backward(loss, None, None, Reduction(), lambda scaled: scaled.backward())
            for optimizer in stepped:
                driver.step(optimizer)
            model.zero_grad()
            finish(world.device)
            seconds.append(time.perf_counter() - started)
    slowest = torch.tensor(seconds[_WARM_UP:], dtype=torch.float64, device=world.device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.tolist()


def _fresh(value: Any) -> Any:
    """The model may edit its batch."""
    if isinstance(value, Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad).clone()
    return copy.deepcopy(value)


def _copy(subject: Subject) -> tuple[nn.Module, list[Optimizer]]:
    try:
        model = copy.deepcopy(subject.model, {id(each): each for each in subject.shared})
    except Exception as error:  # whatever the model holds decides the type
        raise ConfigError(
            f"tuning runs on a copy of the model, and copy.deepcopy raised {error!r}. Make the "
            "model copyable, or turn tuning off."
        ) from error
    twins: dict[Tensor, Tensor] = dict(
        zip(subject.model.parameters(), model.parameters(), strict=True)
    )
    clones = [optimizers.clone(optimizer, twins) for optimizer in subject.optimizers]
    return model, [each for each in clones if any(group["params"] for group in each.param_groups)]


def _refuse_original(_: Tensor) -> None:
    raise ConfigError(
        "tuning runs on a copy of the model, but the copy still calls the original, through a "
        "closure or torch.compile. Tune without that, and train with the saved config."
    )
