"""Lightning's callbacks that average weights. They copy the model before any transform."""

import contextlib
import warnings
from typing import Any

from lightning_rtx._errors import ConfigError
from lightning_rtx._lightning.imports import framework_of
from lightning_rtx._transforms.run import Transforms


def prepare(trainer: Any, transforms: Transforms) -> None:
    stock, sharding = framework_of(trainer).callbacks, transforms.config.sharding
    kinds = stock.WeightAveraging, stock.StochasticWeightAveraging
    if not (found := [each for each in trainer.callbacks if isinstance(each, kinds)]):
        return
    highest = max(sharding.tuning_range or [3]) if sharding.enable_tuning else sharding.stage
    if transforms.stage and highest > 1:
        raise ConfigError(
            f"{type(found[0]).__name__} cannot be used with sharding.stage {highest}, since it "
            "reads whole weights between steps. Use stage 1."
        )
    # They pair buffers by position, so their copy needs qat's too. Faults are reported later, when
    # the model has all of its layers.
    with contextlib.suppress(ConfigError), warnings.catch_warnings(action="ignore"):
        transforms.quantize(trainer.lightning_module)
