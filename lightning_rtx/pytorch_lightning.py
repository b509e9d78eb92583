"""The adapters for the older import, `pytorch_lightning`."""

from types import ModuleType as _ModuleType
from typing import ClassVar as _ClassVar

from lightning_rtx._compat import lightning as _first  # noqa: F401  (it keeps the user's logger)

# isort: split
import pytorch_lightning as _pl

from lightning_rtx._frontends.trainer.elasticity import ElasticityCallback
from lightning_rtx._frontends.trainer.precision import TrainerPrecision as _TrainerPrecision
from lightning_rtx._frontends.trainer.strategy import TrainerStrategy as _TrainerStrategy

__all__ = ["ElasticityCallback", "RTXPrecision", "RTXStrategy"]


class RTXPrecision(_TrainerPrecision, _pl.plugins.Precision):  # type: ignore[misc]
    """As `lightning_rtx.RTXPrecision`."""

    _plugins: _ClassVar[_ModuleType] = _pl.plugins


class RTXStrategy(_TrainerStrategy, _pl.strategies.DDPStrategy):  # type: ignore[misc]
    """As `lightning_rtx.RTXStrategy`."""

    _precision_class = RTXPrecision


RTXStrategy.register_strategies(_pl.strategies.StrategyRegistry)
