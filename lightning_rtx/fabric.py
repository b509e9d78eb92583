"""The adapters for Lightning Fabric. `Fabric(strategy="rtx")` needs only `import lightning_rtx`."""

from types import ModuleType as _ModuleType
from typing import ClassVar as _ClassVar

from lightning_rtx._compat import lightning as _first  # noqa: F401  (it keeps the user's logger)

# isort: split
import lightning.fabric as _fabric
import lightning_fabric as _older

from lightning_rtx._frontends.fabric import FabricPrecision as _FabricPrecision
from lightning_rtx._frontends.fabric import FabricStrategy as _FabricStrategy

__all__ = ["RTXPrecision", "RTXStrategy"]


class RTXPrecision(_FabricPrecision, _fabric.plugins.Precision, _older.plugins.Precision):
    """The precision plugin: each optimizer step happens on every rank or on none.

    Args:
        precision: `16-mixed`, `bf16-mixed`, `bf16-true` or `32-true`.
        **amp_fields: The fields of the config's `amp` section.
    """

    _plugins: _ClassVar[_ModuleType] = _fabric.plugins


class RTXStrategy(_FabricStrategy, _fabric.strategies.DDPStrategy):
    """DDP whose gradients travel through a compressed, overlapped ring.

    Args:
        config: An `RTXConfig`, a mapping or a path. With none, the file named by
            `LIGHTNING_RTX_CONFIG` is read, else the defaults apply.
        **ddp_kwargs: Any argument of `DDPStrategy` or `DistributedDataParallel`.
    """

    _precision_class = RTXPrecision


class _OlderPrecision(_FabricPrecision, _older.plugins.Precision):
    _plugins: _ClassVar[_ModuleType] = _older.plugins


class _OlderStrategy(_FabricStrategy, _older.strategies.DDPStrategy):  # type: ignore[misc]
    """For `lightning_fabric.Fabric(strategy="rtx")`."""

    _precision_class = _OlderPrecision


RTXStrategy.register_strategies(_fabric.strategies.STRATEGY_REGISTRY)
_OlderStrategy.register_strategies(_older.strategies.STRATEGY_REGISTRY)
