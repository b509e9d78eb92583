"""The sections about a step, and how they meet a front end's own flags."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from lightning_rtx._config.model import (
    Count,
    Megabytes,
    Names,
    NonNegative,
    Positive,
    Settings,
    Streams,
    Whole,
    changed,
    lower_case,
)
from lightning_rtx._errors import ConfigError

_YEAR_SECONDS = 365 * 24 * 3600
_LEAST_COMPRESSED_BYTES = 512 * 1024
_HALF_TYPES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16"}
_DTYPE_OF_PRECISION = {"16-mixed": "float16", "bf16-mixed": "bfloat16", "bf16-true": "bfloat16"}


def _half_type(value: object) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    return _HALF_TYPES.get(name, name)


class RingConfig(Settings):
    """How gradients travel between ranks."""

    prefix = "ring."

    enable: bool = True
    """False leaves DDP's own all-reduce in place."""
    compression: Annotated[
        Literal["auto", "none", "fp16", "bf16", "int8", "int4", "int2"], BeforeValidator(lower_case)
    ] = "auto"
    """`none`, `fp16`, `bf16`, `int8`, `int4` or `int2`. `auto` is int8, or exact under 512 KiB."""
    algorithm: Annotated[Literal["auto", "ring", "direct"], BeforeValidator(lower_case)] = "auto"
    """`ring`, or `direct`: straight to each tile's owner. `auto` goes by machines and codec."""
    overlap: bool = True
    """False starts the exchange after backward."""
    buffer_size: Count | None = None
    """Most elements in one message, rounded up to whole tiles when compressing. Null chooses."""
    streams: Streams = 2
    """The number of messages in flight at once. On a card, each has a CUDA stream."""
    error_feedback: bool | None = None
    """Carries rounding error into the next step. Null turns it on for int2 alone."""
    timeout: Annotated[Positive, Field(le=_YEAR_SECONDS)] = 1800.0
    """Seconds to wait for a peer. If it is not set, a timeout given to the framework applies."""
    bucket_mb: Megabytes | None = None
    """The size of a bucket of gradients, in MiB. Null chooses."""

    @property
    def has_feedback(self) -> bool:
        return self.compression == "int2" if self.error_feedback is None else self.error_feedback

    def compression_for(self, nbytes: float) -> str:
        """Name the codec for gradients that take so many bytes together."""
        if self.compression != "auto":
            return self.compression
        return "none" if nbytes < _LEAST_COMPRESSED_BYTES else "int8"


class AmpConfig(Settings):
    """Half precision and the loss scale."""

    prefix = "amp."

    enable: bool = False
    """Turns half precision on, on CPU too. The front end's own precision flag does as well."""
    dtype: Annotated[Literal["float16", "bfloat16"], BeforeValidator(_half_type)] = "float16"
    """The half type: `float16` (`fp16`) or `bfloat16` (`bf16`). The first needs a loss scale."""
    level: Annotated[Literal["o1", "o2", "o3"], BeforeValidator(lower_case)] = "o1"
    """`o1` casts each op, `o2` keeps half weights with fp32 masters, and `o3` has no masters."""
    init_loss_scaling: Positive = 32768.0
    """The loss scale at the start."""
    use_dynamic_loss_scaling: bool = True
    """False holds the scale. An overflow still skips its step."""
    incr_every_n_steps: Count = 1000
    """The scale grows after this many clean steps in a row."""
    incr_ratio: Annotated[Positive, Field(gt=1)] = 2.0
    """The factor by which the scale grows."""
    decr_every_n_nan_or_inf: Count = 2
    """The scale shrinks after this many overflows. Every overflow skips its step."""
    consecutive_overflows: bool = False
    """False counts overflows until the scale next moves. True counts only those in a row."""
    decr_ratio: Annotated[Positive, Field(lt=1)] = 0.8
    """The factor by which the scale shrinks."""
    min_loss_scaling: Positive = 1.0
    """The scale's lower bound."""
    max_loss_scaling: Positive = 2.0**24
    """The scale's upper bound."""
    max_consecutive_skips: Count = 50
    """This many skips in a row that no lower scale can cure raise `DivergenceError`."""
    custom_white_list: Names = Field(default_factory=list)
    """Ops that run in half, such as `softmax`."""
    custom_black_list: Names = Field(default_factory=list)
    """Ops that run in fp32, such as `matmul`."""
    custom_black_varnames: Names = Field(default_factory=list)
    """Parameters or modules that stay fp32, as names or globs."""
    use_fp16_guard: bool = False
    """With float16: only code inside `amp_guard()` runs in half."""
    use_bf16_guard: bool = False
    """With bfloat16: only code inside `amp_guard()` runs in half."""

    def _check(self) -> None:
        check_op_lists(self.custom_white_list, self.custom_black_list)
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


CASTING_FIELDS = (
    *("level", "custom_white_list", "custom_black_list", "custom_black_varnames"),
    *("use_fp16_guard", "use_bf16_guard"),
)
"""The fields of `amp` that say what runs in half. The others are about the loss scale."""


def check_op_lists(white: Iterable[str], black: Iterable[str]) -> None:
    """Raise if an op is listed to run both in half precision and in fp32."""
    if both := sorted({*white} & {*black}):
        raise ConfigError(
            f"The op '{both[0]}' is in both amp.custom_white_list and amp.custom_black_list. Keep "
            "it in one."
        )


class GradientMergeConfig(Settings):
    """Gradient accumulation."""

    prefix = "gradient_merge."

    enable: bool = False
    """Turns the section on."""
    k_steps: Annotated[Count, Field(le=1_000_000)] = 1
    """Micro-batches in a step. Their gradients are exchanged once."""
    avg: bool = True
    """False sums the micro-batches' gradients, where true averages them."""


class LocalStepsConfig(Settings):
    """Workers train apart, and now and then exchange the change in their weights."""

    prefix = "local_steps."

    enable: bool = False
    """Turns the section on. It is another algorithm than DDP's, and ends at another loss."""
    every: Annotated[Count, Field(le=10_000)] = 30
    """Steps between two exchanges of a parameter."""
    outer_lr: Positive = 0.8
    """The learning rate of the Nesterov step that applies the workers' mean change."""
    outer_momentum: Annotated[NonNegative, Field(lt=1)] = 0.7
    """The momentum of that step."""
    overlap_steps: Whole = 2
    """Steps for which training goes on while an exchange travels. At most `every` - 1 count."""

    @property
    def delay(self) -> int:
        return min(self.overlap_steps, self.every - 1)

    def _check(self) -> None:
        if "overlap_steps" in changed(self) and self.overlap_steps >= self.every:
            raise ConfigError(
                f"local_steps.overlap_steps={self.overlap_steps} is not allowed with local_steps."
                f"every={self.every}: an exchange must end before the next of the same parameter "
                f"begins. Give at most {self.every - 1}."
            )


def precision_for(flag: str, amp: AmpConfig) -> str:
    """Combine the front end's precision `flag` with `amp`. Precisions have Lightning's names."""
    if flag == "32-true":
        return flag if not amp.enable else "16-mixed" if amp.dtype == "float16" else "bf16-mixed"
    if (amp.enable or "dtype" in changed(amp)) and _DTYPE_OF_PRECISION.get(flag) != amp.dtype:
        raise ConfigError(
            f"amp.dtype={amp.dtype!r} conflicts with the precision {flag!r}. Choose the half type "
            "in one place. (On CPU, Lightning turns precision='16-mixed' into 'bf16-mixed': for "
            "float16 there, set amp.enable and leave the flag out.)"
        )
    return flag


def accumulation_for(flag: int, flag_name: str, merge: GradientMergeConfig) -> int:
    """Return the micro-batches in a step, from the front end's `flag` or `gradient_merge`."""
    if not merge.enable or merge.k_steps == 1:
        return flag
    if flag not in (1, merge.k_steps):
        raise ConfigError(
            f"gradient_merge.k_steps={merge.k_steps} conflicts with {flag_name}={flag}. Set the "
            "accumulation in one place."
        )
    return merge.k_steps
