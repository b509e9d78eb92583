"""The paths under which pickles of earlier releases name our classes.

A pickled module holds its hooks. Those of a run that is over do nothing, so they load as no-ops.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from lightning_rtx._data.planner import BatchPlan
from lightning_rtx._hooks import NO_OP
from lightning_rtx._session.ddp import LazyDDP


def _no_op(_: None) -> Any:
    return NO_OP


def _scope(quantizer: Any, _is_persistent: bool) -> Any:
    """The pickle takes `enter` and `leave` from the result. Only qat's scope has a factory."""
    return quantizer or SimpleNamespace(enter=NO_OP, leave=NO_OP)


# These are named too, and must stay where they are: `_transforms.qat.Quantizer`,
# `_transforms.recompute._Recomputed`, and the classes of `_config.root`, `_config.sections`,
# `_config.elasticity` and `_config.transforms`.
_MOVED: dict[str, dict[str, Any]] = {
    "_elastic": {},
    "_elastic.planner": {"BatchPlan": BatchPlan},
    "_loop": {},
    "_loop.handle": {"Handle": LazyDDP},
    "_step.scaler": {"_Remember": _no_op},
    "_transforms.scopes": {"Scope": _scope},
    "_transforms.weights": {"_OnLoad": _no_op},
}


def install() -> None:
    """Make the old paths importable. A module of such a name that is loaded gains the old names."""
    for path, names in _MOVED.items():
        name = f"{__package__}.{path}"
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module).update(names | vars(module))
