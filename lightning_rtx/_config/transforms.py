"""The sections that change how the model is held and run, and the tuner's."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from lightning_rtx._config.model import (
    Count,
    Megabytes,
    Names,
    NonNegative,
    Settings,
    Streams,
    listed,
    lower_case,
    one_of,
)
from lightning_rtx._errors import ConfigError

_Stage = Annotated[Count, Field(le=3)]
_Stages = Annotated[list[_Stage], Field(max_length=100), BeforeValidator(listed)]
_TrialStep = Annotated[Count, Field(le=10_000)]
_Bits = Annotated[Count, Field(ge=2, le=16)]
_Gib = Annotated[NonNegative, Field(le=1_000_000)]
_Resident = Literal["auto"] | _Gib | Annotated[list[_Gib], Field(min_length=1, max_length=10_000)]
_RESIDENT_CHOICES = (
    "'auto', a number of GiB from 0 up, or a list with one for each rank, such as [12, 4]"
)
SKIP_QUANT = "skip_quant"


class RecomputeConfig(Settings):
    """Trade compute for the memory of activations."""

    prefix = "recompute."

    enable: bool = False
    """Turns the section on."""
    checkpoints: Names = Field(default_factory=list)
    """Modules to recompute, as names, globs or class names. Empty picks the repeated blocks."""


class ShardingConfig(Settings):
    """Spread the training state over the ranks."""

    prefix = "sharding."

    enable: bool = False
    """Turns the section on."""
    stage: _Stage = 1
    """1 shards the optimizer's state, 2 the gradients too, and 3 the parameters too."""
    degree: Count = 8
    """Ranks that share one copy. It is capped at the world size, and must then divide it."""
    partition_algor: Annotated[Literal["greedy_even", "use_order"], BeforeValidator(lower_case)] = (
        "greedy_even"
    )
    """In stage 1, `greedy_even` balances the ranks, and `use_order` gives each a block in order."""
    param_compression: Annotated[Literal["none", "int8", "int4"], BeforeValidator(lower_case)] = (
        "none"
    )
    """Stages 1 and 2 send the changes of weights in this format. Stage 3 sends weights, in int8."""
    enable_overlap: bool = False
    """Lets the all-gathers of parameters go on while the model computes."""
    param_comm_stream_num: Streams = 1
    """The number of all-gathers of parameters in flight at once."""
    grad_comm_stream_num: Streams = 1
    """The number of transfers of gradients in flight at once."""
    param_bucket_size_numel: Count = 1
    """The least elements in a bucket of parameters. With 1, the package chooses."""
    grad_bucket_size_numel: Count = 1
    """The least elements in a bucket of gradients. With 1, the package chooses."""
    segment_broadcast_MB: Megabytes = 32.0
    """Most megabytes that a rank sends in one transfer of parameters."""
    enable_hierarchical_comm: bool = False
    """Reduces inside each machine first, and then between machines."""
    enable_tuning: bool = False
    """Lets the tuner choose the stage. It needs `tuning.enable`."""
    tuning_range: _Stages = Field(default_factory=list)
    """The stages to try. Empty tries all three."""


class OffloadConfig(Settings):
    """Keep the optimizer's state or the frozen weights in host memory."""

    prefix = "offload."

    enable: bool = False
    """Keeps the optimizer's state and the fp32 masters in host memory, and steps there."""
    frozen: bool = False
    """Uploads frozen weights from host memory block by block. It does not need `enable`."""
    resident_gib: Annotated[_Resident, one_of(_RESIDENT_CHOICES)] = "auto"
    """GiB of them that stay on a card: a number, one for each rank, or `auto` for what fits."""

    def _check(self) -> None:
        if self.resident_gib != "auto" and not self.frozen:
            raise ConfigError("offload.resident_gib needs offload.frozen. Set both, or drop it.")


class QatConfig(Settings):
    """Quantisation-aware training of linear and convolution layers."""

    prefix = "qat."

    enable: bool = False
    """Turns the section on."""
    weight_bits: _Bits = 8
    """Bits of a weight, from 2 to 16."""
    activation_bits: _Bits = 8
    """Bits of a layer's input, from 2 to 16."""
    channel_wise_abs_max: bool = True
    """True gives each output channel a scale, and false the whole weight."""
    not_quant_pattern: Names = Field(default_factory=lambda: [SKIP_QUANT])
    """Modules to leave alone, as parts of names, globs or class names."""
    algo: Annotated[Literal["abs_max"] | None, BeforeValidator(lower_case)] = None
    """How a weight's scale is found. Null is `abs_max`, the only way."""


class TuningConfig(Settings):
    """Time the speed settings on the real model, at the first batch."""

    prefix = "tuning."

    enable: bool = False
    """Turns the section on. The tuner turns it off when it writes the winner."""
    profile_start_step: _TrialStep = 1
    """The first step of a trial that is timed, after the warm-up."""
    profile_end_step: _TrialStep = 1
    """The last step of a trial that is timed."""
    run_after_tuning: bool = True
    """False saves the winner and stops, where true trains with it."""
    debug: bool = False
    """Saves each trial's record."""

    def _check(self) -> None:
        if self.profile_start_step > self.profile_end_step:
            raise ConfigError(
                f"tuning.profile_start_step={self.profile_start_step} is not allowed: it must be "
                f"at most tuning.profile_end_step, which is {self.profile_end_step}."
            )
