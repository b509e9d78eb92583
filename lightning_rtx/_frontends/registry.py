"""Put the `rtx` names into Lightning's registries, without importing Lightning."""

import importlib
from functools import partial
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

_START_METHODS = {"rtx": "popen", "rtx_spawn": "spawn", "rtx_fork": "fork", "rtx_notebook": "fork"}
_SUFFIXES = {
    "": {},
    "_find_unused_parameters_true": {"find_unused_parameters": True},
    "_find_unused_parameters_false": {"find_unused_parameters": False},
}
_STRATEGIES = {  # each import of Lightning: its registry, and the module and name of our strategy
    "lightning.pytorch": ("StrategyRegistry", "_frontends.trainer", "RTXStrategy"),
    "pytorch_lightning": ("StrategyRegistry", "pytorch_lightning", "RTXStrategy"),
    "lightning.fabric": ("STRATEGY_REGISTRY", "fabric", "RTXStrategy"),
    "lightning_fabric": ("STRATEGY_REGISTRY", "fabric", "_OlderStrategy"),
}


def strategy_class(framework: str) -> Any:
    """Our strategy for one of the four imports of Lightning."""
    _, module, name = _STRATEGIES[framework]
    return getattr(importlib.import_module(f"lightning_rtx.{module}"), name)


def register(registry: Any, strategy: Any) -> None:
    for name, start_method in _START_METHODS.items():
        for suffix, extra in _SUFFIXES.items():
            registry.register(
                name + suffix,
                strategy,
                description=f"DDP over a compressed ring, with start method '{start_method}'",
                override=True,
                start_method=start_method,
                **extra,
            )


def install() -> None:
    """Register in the imports of Lightning that are there, and in the others once they come."""
    for framework in _STRATEGIES:
        register_post_import_hook(partial(_register_lazily, framework), f"{framework}.strategies")


def _register_lazily(framework: str, strategies: ModuleType) -> None:
    """Our classes cannot be loaded yet, since the import of Lightning is still under way."""

    def make(**arguments: Any) -> Any:
        return strategy_class(framework)(**arguments)

    register(getattr(strategies, _STRATEGIES[framework][0]), make)
