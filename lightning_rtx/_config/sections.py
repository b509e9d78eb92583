"""The sections of the config and their fields."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from lightning_rtx._config.model import Count, Positive, Settings, changed, lower_case
from lightning_rtx._errors import ConfigError

_YEAR_SECONDS = 365 * 24 * 3600


class RingConfig(Settings):
    """How gradients travel between ranks."""

    prefix = "ring."

    enable: bool = True
    """False leaves DDP's own all-reduce in place."""
    compression: Annotated[
        Literal["none", "fp16", "bf16", "int8", "int4"], BeforeValidator(lower_case)
    ] = "int8"
    """The format of gradients on the link: `none`, `fp16`, `bf16`, `int8` or `int4`."""
    overlap: bool = True
    """False starts the exchange after backward."""
    buffer_size: Count | None = None
    """Most elements in one message, rounded up to whole tiles when compressing. Null chooses."""
    streams: Count = 2
    """Messages in flight."""
    error_feedback: bool = False
    """Carries rounding error into the next step. It needs twice the gradients' memory."""
    timeout: Annotated[Positive, Field(le=_YEAR_SECONDS)] = 1800.0
    """Seconds to wait for a peer. A process group that the package starts gets it too."""


class AmpConfig(Settings):
    """Half precision and the loss scale."""

    prefix = "amp."

    enable: bool = False
    """Turns half precision on, on CPU too. The front end's own precision flag does as well."""
    dtype: Annotated[Literal["float16", "bfloat16"], BeforeValidator(lower_case)] = "float16"
    """The half type: `float16` or `bfloat16`. Only the first needs a loss scale."""
    init_loss_scaling: Positive = 32768.0
    """The scale at the start."""
    use_dynamic_loss_scaling: bool = True
    """False holds the scale. An overflow still skips its step."""
    incr_every_n_steps: Count = 1000
    """The scale grows after this many clean steps in a row."""
    incr_ratio: Annotated[Positive, Field(gt=1)] = 2.0
    """The factor by which it grows."""
    decr_every_n_nan_or_inf: Count = 2
    """The scale shrinks after this many overflows in a row. Every overflow skips its step."""
    decr_ratio: Annotated[Positive, Field(lt=1)] = 0.8
    """The factor by which it shrinks."""
    min_loss_scaling: Positive = 1.0
    """The scale's lower bound."""
    max_loss_scaling: Positive = 2.0**24
    """The scale's upper bound."""
    max_consecutive_skips: Count = 50
    """This many skips in a row that no lower scale can cure raise `DivergenceError`."""

    def _check(self) -> None:
        low, high, start = self.min_loss_scaling, self.max_loss_scaling, self.init_loss_scaling
        if low > high:
            raise ConfigError(
                f"amp.min_loss_scaling={low:g} is not allowed: it must be at most "
                f"amp.max_loss_scaling, which is {high:g}."
            )
        if "init_loss_scaling" in changed(self) and not low <= start <= high:
            raise ConfigError(
                f"amp.init_loss_scaling={start:g} is not allowed: it must lie between "
                f"amp.min_loss_scaling ({low:g}) and amp.max_loss_scaling ({high:g})."
            )


class GradientMergeConfig(Settings):
    """Gradient accumulation."""

    prefix = "gradient_merge."

    enable: bool = False
    """Turns the section on."""
    k_steps: Count = 1
    """Micro-batches in a step. Their gradients are exchanged once."""
    avg: bool = True
    """False sums the micro-batches' gradients, where true averages them."""
