"""Train a copy of the model on its first batch, with one candidate's settings, and time it."""

import contextlib
import copy
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rtx._compat.modules import map_tensors, tensors_in
from lightning_rtx._config import RTXConfig
from lightning_rtx._errors import ConfigError
from lightning_rtx._params import clone_optimizer
from lightning_rtx._session.ddp import LazyDDP
from lightning_rtx._session.loop_traits import LoopTraits
from lightning_rtx._session.models import Models
from lightning_rtx._session.steps import Steps
from lightning_rtx._step.counts import MicroBatch
from lightning_rtx._step.run_state import RunState
from lightning_rtx._transforms import Amp

_WARM_UP = 2  # DDP rebuilds its buckets in the second step


@dataclass(frozen=True)
class Subject:
    """The model to time, and how a front end runs it on a batch."""

    model: nn.Module
    call: Callable[..., Any]
    """It takes a copy of the model and the batch, and returns a loss or outputs to make one of."""
    batch: tuple[Sequence[Any], Mapping[str, Any]]
    accumulation: int
    shared: Sequence[object] = ()
    """What the model refers to, and a copy may share."""


class _Called(nn.Module):
    """Puts the subject's call inside DDP's forward."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self._call = model, call

    def forward(self, *args: Any, **kwargs: Any) -> Tensor | None:
        found = tensors_in(self._call(self.model, *args, **kwargs))
        outputs = [each for each in found if each.requires_grad]
        if not outputs:  # a batch that the model leaves out, while other ranks wait in backward
            outputs = [
                p * 0
                for p in self.model.parameters()
                if type(p) is nn.Parameter and p.requires_grad
            ]
        return torch.stack([each.float().mean() for each in outputs]).sum() if outputs else None


def time_steps(
    run: Models, subject: Subject, config: RTXConfig, ddp_kwargs: Mapping[str, Any]
) -> list[float]:
    """The seconds that each step up to `profile_end_step` takes on the slowest rank."""
    world, comm, device = run.world, run.world.comm(), run.world.device
    model, optimizers = _copy(subject, run.optimizers)
    state = RunState()  # which has no loss scale, with which early steps would be skipped
    models = Models(config, Amp(run.amp.config, run.amp.precision), world, state.residuals)
    steps = Steps(models, state, LoopTraits())
    wrapper, half = LazyDDP(_Called(model, subject.call), device, ddp_kwargs), models.amp.dtype
    seconds = []
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stack.push(lambda _, error, __: models.close(error))
        for parameter in subject.model.parameters():
            if parameter.requires_grad:
                stack.enter_context(parameter.register_hook(_raise_for_original))
        models.convert(model, others=[subject.model])
        models.distribute(model, ddp_kwargs, wrapper.wrap)
        for optimizer in optimizers:
            steps.add_optimizer(optimizer)
        for _ in range(_WARM_UP + config.tuning.profile_end_step):
            comm.barrier()
            started = time.perf_counter()
            for index in range(subject.accumulation):
                args, kwargs = _fresh(subject.batch)
                wrapper.require_backward_grad_sync = index == subject.accumulation - 1
                autocast = torch.autocast(device.type, half, half is not None)
                with models.transforms.autocast(autocast, device.type), models.calling(model):
                    loss = wrapper(*args, **kwargs)
                steps.backward(loss, MicroBatch(closes_step=False))
            for optimizer in optimizers:
                steps.step(optimizer)
            steps.end_batch()
            model.zero_grad()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            seconds.append(time.perf_counter() - started)
    slowest = torch.tensor(seconds, dtype=torch.float64, device=device)
    comm.all_reduce(slowest, "max")
    return slowest[_WARM_UP:].tolist()


def _fresh(batch: Any) -> Any:
    """A copy of the batch, since the model may edit it."""
    leaves = map_tensors(lambda each: each.detach().requires_grad_(each.requires_grad), batch)
    return map_tensors(Tensor.clone, copy.deepcopy(leaves))


def _copy(subject: Subject, optimizers: list[Optimizer]) -> tuple[nn.Module, list[Optimizer]]:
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
    clones = [clone_optimizer(optimizer, twins) for optimizer in optimizers]
    return model, [each for each in clones if any(group["params"] for group in each.param_groups)]


def _raise_for_original(_: Tensor) -> None:
    raise ConfigError(
        "tuning runs on a copy of the model, but the copy still calls the original, through a "
        "closure or torch.compile. Tune without that, and train with the saved config."
    )
