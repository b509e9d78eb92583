"""Why a program is left alone. Each function gives a clause that says so, or None."""

import os
from typing import Any

from lightning_rtx._run.notices import ONE_DEVICE

OWN_HOOK = "it brings its own communication hook"


def has_options() -> bool:
    """Return whether the config changes how a run trains, apart from the ring."""
    from lightning_rtx._config import changed, resolve_config

    return not changed(resolve_config(None)).keys() <= {"ring", "report"}


def acts_on_one_device() -> bool:
    from lightning_rtx._config import resolve_config

    return has_options() or resolve_config(None).report.file is not None


def is_one_device_with_options(strategy: Any) -> bool:
    """Return whether ours is to take the place of Lightning's strategy for one device.

    A rank of a larger run may make a Trainer of its own, to test what the run has trained.
    """
    from lightning_rtx._session import has_other_ranks

    if type(strategy).__name__ != "SingleDeviceStrategy" or of_device(strategy.root_device.type):
        return False
    is_alone = not has_other_ranks() and int(os.getenv("WORLD_SIZE") or 1) == 1
    return is_alone and acts_on_one_device()


def of_strategy(strategy: Any, ours: type) -> str | None:
    """`strategy` is the one that a Trainer or Fabric has chosen, and `ours` is for that import."""
    from lightning_rtx._compat import lightning as private

    classes = type(strategy).__mro__
    stock = next(base for base in ours.__mro__ if base.__name__ == "DDPStrategy")
    lightnings = [each for each in classes if each.__module__.startswith(stock.__module__[:-3])]
    if strategy.world_size == 1 and not (isinstance(strategy, stock) and acts_on_one_device()):
        return ONE_DEVICE
    if lightnings[0] is not stock:
        return f"it asks for {lightnings[0].__name__}"
    if private.comm_hook(strategy, None) is not None:
        return OWN_HOOK
    overridden = {
        name for base in ours.__mro__ if not issubclass(stock, base) for name in vars(base)
    }
    for subclass in classes[: classes.index(stock)]:
        for name in sorted(overridden.intersection(vars(subclass)) - {"__init__"}):
            # Such a method would hide ours, and leave a run half set up.
            code = getattr(getattr(subclass, name), "__code__", None)
            if code and "super" not in code.co_names:
                return f"its {subclass.__name__}.{name} does not call super()"
    return of_device(strategy.parallel_devices[0].type)


def of_accelerator(accelerator: Any) -> str | None:
    kind, handler = accelerator.distributed_type.value, accelerator.ddp_handler
    if not kind.startswith(("NO", "MULTI_")):
        return f"it asks for {kind}"
    if accelerator.num_processes == 1 and not acts_on_one_device():
        return ONE_DEVICE
    if getattr(accelerator, "parallelism_config", None) or accelerator.state.torch_tp_plugin:
        return "it asks for tensor or context parallelism"
    if handler and handler.comm_hook.value != "no":
        return OWN_HOOK
    return of_device(accelerator.device.type)


def of_device(kind: str) -> str | None:
    return None if kind in ("cpu", "cuda") else f"it runs on {kind}"
