"""Why a program is left alone. Each function gives a clause that says so, or None."""

from typing import Any

from lightning_rtx._run.notices import ONE_DEVICE

OWN_HOOK = "it brings its own communication hook"


def of_strategy(strategy: Any, ours: type) -> str | None:
    """`strategy` is the one that a Trainer or Fabric has chosen, and `ours` is for that import."""
    from lightning_rtx._compat import lightning as private

    classes = type(strategy).__mro__
    stock = next(base for base in ours.__mro__ if base.__name__ == "DDPStrategy")
    lightnings = [each for each in classes if each.__module__.startswith(stock.__module__[:-3])]
    if strategy.world_size == 1:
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
    if accelerator.num_processes == 1:
        return ONE_DEVICE
    if getattr(accelerator, "parallelism_config", None) or accelerator.state.torch_tp_plugin:
        return "it asks for tensor or context parallelism"
    if handler and handler.comm_hook.value != "no":
        return OWN_HOOK
    return of_device(accelerator.device.type)


def of_device(kind: str) -> str | None:
    return None if kind in ("cpu", "cuda") else f"it runs on {kind}"
