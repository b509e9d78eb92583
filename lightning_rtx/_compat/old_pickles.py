"""Open pickles of earlier releases, which name classes that have since moved or gone.

A pickled module holds its hooks. Those of a run that is over do nothing, so they load as no-ops.
"""

import pkgutil
import sys
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from lightning_rtx._compat.hooks import NO_OP

# Pickles also name the classes of `_config`, `_data`, `_step` and `_transforms`, those of the front
# ends, `_comm.residuals.Residuals` and `_compat.Overrides`. Add a line here to move one of them.
_MOVED: dict[str, dict[str, str]] = {
    # Version 0.2.0
    "_elastic": {},
    "_elastic.planner": {"BatchPlan": "_data.planner:BatchPlan"},
    "_loop": {},
    "_loop.handle": {"Handle": "_session.ddp:LazyDDP"},
    "_step.scaler": {"_Remember": "_compat.old_pickles:_no_op"},
    "_transforms.scopes": {"Scope": "_compat.old_pickles:_scope"},
    "_transforms.weights": {"_OnLoad": "_compat.old_pickles:_no_op"},
    # Version 0.3.0
    "_frontends.ddp": {
        "Faces": "_compat.old_pickles:_Holder",
        "LossScaler": "_frontends.loss_scaler:LossScaler",
    },
    "_frontends.loop": {"Loop": "_compat.old_pickles:_Holder"},
    "_session.session": {"Session": "_compat.old_pickles:_SESSION"},
    "_session.state": {"RunState": "_step.run_state:RunState"},
    "_workers": {"_WorkerInit": "_data.loader_workers:_WorkerInit"},
}


def install() -> None:
    """Make the old paths importable. What they name is imported once a pickle asks for it."""
    for path, names in _MOVED.items():
        module = ModuleType(f"lightning_rtx.{path}")
        vars(module)["__getattr__"] = partial(_resolve, names)
        sys.modules[module.__name__] = module


def upgraded(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of a pickled front end or scaler, as today's class needs them."""
    if "_loop" not in attributes:
        return attributes
    kept = {name: value for name, value in attributes.items() if name not in ("_loop", "_faces")}
    session, _ = attributes["_loop"].content
    return kept | {"_session": session, "_state": session.state, "_ring": None}


def _resolve(names: dict[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"lightning_rtx.{names[name]}")


def _no_op(_: None) -> Any:
    return NO_OP


def _scope(quantizer: Any, _is_persistent: bool) -> Any:
    """The pickle takes `enter` and `leave` from the result. Only qat's scope has a factory."""
    return quantizer or SimpleNamespace(enter=NO_OP, leave=NO_OP)


class _Holder:
    """Stands for a class that has gone, and holds its pickled state."""

    def __setstate__(self, content: Any) -> None:
        self.content = content


def _copied_session(state: Any, size: int | None, amp: Any) -> Any:
    return pkgutil.resolve_name("lightning_rtx._session.interface:copy_of")(state, size, amp)


_SESSION = SimpleNamespace(bare=_copied_session)
