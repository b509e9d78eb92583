"""The paths under which pickles of earlier releases name our classes.

A pickled module holds its hooks. Those of a run that is over do nothing, so they load as no-ops.
"""

import pkgutil
import sys
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from lightning_rtx._hooks import NO_OP


def _no_op(_: None) -> Any:
    return NO_OP


def _scope(quantizer: Any, _is_persistent: bool) -> Any:
    """The pickle takes `enter` and `leave` from the result. Only qat's scope has a factory."""
    return quantizer or SimpleNamespace(enter=NO_OP, leave=NO_OP)


# These are named too, and must stay where they are: `_transforms.qat.Quantizer`,
# `_transforms.recompute._Recomputed`, and the classes of `_config.root`, `_config.sections`,
# `_config.elasticity` and `_config.transforms`.
_MOVED: dict[str, dict[str, str]] = {
    "_elastic": {},
    "_elastic.planner": {"BatchPlan": "_data.planner:BatchPlan"},
    "_loop": {},
    "_loop.handle": {"Handle": "_session.ddp:LazyDDP"},
    "_step.scaler": {"_Remember": "_legacy:_no_op"},
    "_transforms.scopes": {"Scope": "_legacy:_scope"},
    "_transforms.weights": {"_OnLoad": "_legacy:_no_op"},
}


def install() -> None:
    """Make the old paths importable. What they name is imported once a pickle asks for it."""
    for path, names in _MOVED.items():
        module = sys.modules[f"{__package__}.{path}"] = ModuleType(f"{__package__}.{path}")
        vars(module)["__getattr__"] = partial(_resolve, names)


def _resolve(names: dict[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"{__package__}.{names[name]}")
