"""Data-parallel training on a slow link. Importing the package registers `strategy="rtx"`.

It imports neither torch nor a training framework until a name that needs one is used.
"""

import typing as _typing

from lightning_rtx._compat import lazy_imports as _lazy_imports
from lightning_rtx._compat import old_pickles as _old_pickles
from lightning_rtx._errors import (
    ConfigError,
    DivergenceError,
    ElasticityConfigError,
    ElasticityError,
    ElasticityIncompatibleWorldSize,
    RingError,
    RTXError,
)
from lightning_rtx._frontends import registry as _registry

if _typing.TYPE_CHECKING:
    from lightning_rtx._config import RTXConfig
    from lightning_rtx._data.deepspeed import compute_elastic_config
    from lightning_rtx._data.planner import BatchPlan
    from lightning_rtx._frontends.loss_scaler import LossScaler
    from lightning_rtx._frontends.ring import Ring
    from lightning_rtx._frontends.trainer import RTXPrecision, RTXStrategy
    from lightning_rtx._frontends.trainer.elasticity import ElasticityCallback
    from lightning_rtx._transforms.casts import amp_guard
    from lightning_rtx._transforms.qat import export_quantized

__version__ = "0.4.0"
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

__getattr__, __dir__ = _lazy_imports.lazy_names(
    __name__,
    {
        "BatchPlan": "_data.planner",
        "ElasticityCallback": "_frontends.trainer.elasticity",
        "LossScaler": "_frontends.loss_scaler",
        "RTXConfig": "_config",
        "RTXPrecision": "_frontends.trainer",
        "RTXStrategy": "_frontends.trainer",
        "Ring": "_frontends.ring",
        "amp_guard": "_transforms.casts",
        "compute_elastic_config": "_data.deepspeed",
        "export_quantized": "_transforms.qat",
    }
    | {
        name: name
        for name in ("accelerate", "fabric", "pytorch_lightning", "testing", "transformers")
    },
)

_old_pickles.install()
_registry.install()
