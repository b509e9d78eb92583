"""Lightning can be imported under two names, and each has its own copy of every class."""

from types import ModuleType

from lightning_utilities.core import rank_zero

# Each import points the shared `rank_zero_info` at its own logger. That of the user's import stays,
# or their logging settings would stop acting.
_users_logger = getattr(rank_zero, "log", None)

import lightning_fabric  # noqa: E402, F401
import pytorch_lightning as older  # noqa: E402

# isort: split
import lightning.pytorch  # noqa: E402

if _users_logger is not None and _users_logger.name != rank_zero.__name__:
    rank_zero.log = _users_logger


def framework_of(trainer: object) -> ModuleType:
    return older if isinstance(trainer, older.Trainer) else lightning.pytorch
