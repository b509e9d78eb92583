"""For a loop that the user runs: wrap a model now, and tune when its first batch comes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from lightning_rtx._loop.driver import Driver
from lightning_rtx._loop.handle import LazyDDP
from lightning_rtx._step import start
from lightning_rtx._tuning.search import tune
from lightning_rtx._tuning.trial import Subject


def needs_lazy_ddp(driver: Driver) -> bool:
    """The framework's own DDP will not do."""
    return driver.config.tuning.enable or driver.transforms.replaces_ddp


def wrap(
    driver: Driver,
    model: nn.Module,
    called: nn.Module,
    ddp_kwargs: Mapping[str, Any],
    accumulation: Callable[[], int],
    folder: Path,
) -> LazyDDP:
    """`called` is the model, or its compiled form."""
    handle, transforms = LazyDDP(called), driver.transforms

    def at_first_batch(args: Any, kwargs: Any) -> None:
        if driver.config.tuning.enable:  # another model may have come first
            facts = accumulation(), ddp_kwargs, transforms.amp, transforms.world
            subject = Subject(model, transforms.optimizers, _call, (args, kwargs), *facts)
            tune(subject, driver.config, folder)
            driver.drop_ring()
            if not driver.config.tuning.run_after_tuning:
                raise SystemExit(0)
        driver.distribute(model, handle, ddp_kwargs)

    if driver.config.tuning.enable:
        start.share_state(model, transforms.world.size)
        handle.at_first_batch = at_first_batch
    else:
        driver.distribute(model, handle, ddp_kwargs)
    return handle


def _call(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if "_original_forward" in vars(model):  # Accelerate's autocast may be bound to the original
        model.forward = vars(model).pop("_original_forward")
    return model(*args, **kwargs)
