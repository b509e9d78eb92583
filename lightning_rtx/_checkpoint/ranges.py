"""Save qat's ranges beside a `state_dict`, which then still loads into the plain model."""

from collections.abc import Mapping

from torch import nn

from lightning_rtx._config import RTXConfig
from lightning_rtx._transforms import qat

RANGES_KEY = qat.CHECKPOINT_KEY
ranges_of = qat.ranges_of


def load_ranges(model: nn.Module, ranges: Mapping[str, float], config: RTXConfig) -> None:
    """Quantise the model if the config says so, since it may be loaded before it is set up."""
    if config.qat.enable:
        qat.apply(model, config.qat)
    qat.load_ranges(model, ranges)
