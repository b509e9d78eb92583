"""Lightning can be imported under two names, and each has its own copy of every class."""

from types import ModuleType

import lightning.pytorch
import pytorch_lightning


def framework_of(trainer: object) -> ModuleType:
    return (
        pytorch_lightning if isinstance(trainer, pytorch_lightning.Trainer) else lightning.pytorch
    )
