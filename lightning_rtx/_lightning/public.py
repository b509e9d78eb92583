"""The adapters for `lightning.pytorch`."""

from types import ModuleType
from typing import ClassVar

import lightning.pytorch as pl

from lightning_rtx._lightning.elasticity import TrainerElasticity
from lightning_rtx._lightning.precision import TrainerPrecision
from lightning_rtx._lightning.strategy import TrainerStrategy


class RTXPrecision(TrainerPrecision, pl.plugins.Precision):
    """The precision plugin: each optimizer step happens on every rank or on none.

    Args:
        precision: `16-mixed`, `bf16-mixed`, `bf16-true` or `32-true`.
        **amp_fields: The fields of the config's `amp` section.
    """

    __module__ = "lightning_rtx"
    framework: ClassVar[ModuleType] = pl
    plugins: ClassVar[ModuleType] = pl.plugins


class ElasticityCallback(TrainerElasticity, pl.Callback):
    """Holds one global batch on any number of ranks, and resumes exactly in mid-epoch.

    Args:
        **elasticity_fields: The fields of the config's `elasticity` section.
    """

    __module__ = "lightning_rtx"
    framework: ClassVar[ModuleType] = pl


class RTXStrategy(TrainerStrategy, pl.strategies.DDPStrategy):
    """DDP whose gradients travel through a compressed, overlapped ring.

    Args:
        config: An `RTXConfig`, a mapping or a path. With none, the file named by
            `LIGHTNING_RTX_CONFIG` is read, else the defaults apply.
        **ddp_kwargs: Any argument of `DDPStrategy` or `DistributedDataParallel`.
    """

    __module__ = "lightning_rtx"
    framework: ClassVar[ModuleType] = pl
    precision_class = RTXPrecision
    elasticity_class = ElasticityCallback
