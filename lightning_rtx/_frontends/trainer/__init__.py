"""The front end for Lightning's Trainer. These are the classes for `lightning.pytorch`."""

from types import ModuleType
from typing import Any, ClassVar

from lightning_rtx._compat import lightning as _first  # noqa: F401  (it keeps the user's logger)

# isort: split
import lightning.pytorch as pl
import pytorch_lightning

from lightning_rtx._frontends.trainer.precision import TrainerPrecision
from lightning_rtx._frontends.trainer.strategy import TrainerStrategy

_OlderPrecision: Any = pytorch_lightning.plugins.Precision  # so that both Trainers take it


class RTXPrecision(TrainerPrecision, pl.plugins.Precision, _OlderPrecision):  # type: ignore[misc]
    """The precision plugin: each optimizer step happens on every rank or on none.

    Args:
        precision: `16-mixed`, `bf16-mixed`, `bf16-true` or `32-true`.
        **amp_fields: The fields of the config's `amp` section.
    """

    __module__ = "lightning_rtx"
    _plugins: ClassVar[ModuleType] = pl.plugins


class RTXStrategy(TrainerStrategy, pl.strategies.DDPStrategy):
    """DDP whose gradients travel through a compressed, overlapped ring.

    Args:
        config: An `RTXConfig`, a mapping or a path. With none, the file named by
            `LIGHTNING_RTX_CONFIG` is read, else the defaults apply.
        **ddp_kwargs: Any argument of `DDPStrategy` or `DistributedDataParallel`.
    """

    __module__ = "lightning_rtx"
    _precision_class = RTXPrecision


RTXStrategy.register_strategies(pl.strategies.StrategyRegistry)
