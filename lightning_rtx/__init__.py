"""Data-parallel training on a slow link. Importing the package registers `strategy="rtx"`."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from lightning_rtx._compat import lightning as _lightning  # noqa: F401  (before any other of ours)

# isort: split
from lightning_rtx import _legacy, fabric, pytorch_lightning  # noqa: F401  (each registers its strategy)
from lightning_rtx._config import RTXConfig
from lightning_rtx._data.deepspeed import compute_elastic_config
from lightning_rtx._data.planner import BatchPlan
from lightning_rtx._errors import (
    ConfigError,
    DivergenceError,
    ElasticityConfigError,
    ElasticityError,
    ElasticityIncompatibleWorldSize,
    RingError,
    RTXError,
)
from lightning_rtx._frontends.ddp import LossScaler, Ring
from lightning_rtx._frontends.trainer import RTXPrecision, RTXStrategy
from lightning_rtx._frontends.trainer.elasticity import ElasticityCallback
from lightning_rtx._transforms.casts import amp_guard
from lightning_rtx._transforms.qat import export_quantized

_legacy.install()

__version__ = "0.2.0"
__all__ = [
    "BatchPlan",
    "ConfigError",
    "DivergenceError",
    "ElasticityCallback",
    "ElasticityConfigError",
    "ElasticityError",
    "ElasticityIncompatibleWorldSize",
    "LossScaler",
    "RTXConfig",
    "RTXError",
    "RTXPrecision",
    "RTXStrategy",
    "Ring",
    "RingError",
    "amp_guard",
    "compute_elastic_config",
    "export_quantized",
]


def __getattr__(name: str) -> _ModuleType:
    """The submodules that are slow to import, or need an extra, load on first use."""
    if name in ("accelerate", "testing", "transformers"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
