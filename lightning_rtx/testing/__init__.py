"""Test distributed code on real ranks, and compare N cards with one."""

import typing as _typing

from lightning_rtx._compat import lazy_imports as _lazy_imports
from lightning_rtx.testing._spawn import spawn

if _typing.TYPE_CHECKING:
    from lightning_rtx.testing._causes import Cause
    from lightning_rtx.testing._parity import assert_loss_parity, compare_losses

__all__ = ["Cause", "assert_loss_parity", "compare_losses", "spawn"]

# These import Lightning, which `spawn` does not need.
__getattr__, __dir__ = _lazy_imports.lazy_names(
    __name__,
    {
        "Cause": "testing._causes",
        "assert_loss_parity": "testing._parity",
        "compare_losses": "testing._parity",
    },
)
