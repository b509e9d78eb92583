"""Settle what both the config and a front end's own flags can set."""

from lightning_rtx._config.model import changed
from lightning_rtx._config.sections import AmpConfig, GradientMergeConfig
from lightning_rtx._errors import ConfigError

_HALF_TYPES = {"16-mixed": "float16", "bf16-mixed": "bfloat16", "bf16-true": "bfloat16"}


def precision_for(flag: str, amp: AmpConfig) -> str:
    """The precision to run in. It and the front end's `flag` are spelt as Lightning does."""
    if flag == "32-true":
        return flag if not amp.enable else "16-mixed" if amp.dtype == "float16" else "bf16-mixed"
    if (amp.enable or "dtype" in changed(amp)) and _HALF_TYPES.get(flag) != amp.dtype:
        raise ConfigError(
            f"amp.dtype={amp.dtype!r} conflicts with the precision {flag!r}. Choose the half type "
            "in one place. (On CPU, Lightning turns precision='16-mixed' into 'bf16-mixed': for "
            "float16 there, set amp.enable and leave the flag out.)"
        )
    return flag


def accumulation_for(flag: int, flag_name: str, merge: GradientMergeConfig) -> int:
    """The micro-batches in a step."""
    if not merge.enable or merge.k_steps == 1:
        return flag
    if flag not in (1, merge.k_steps):
        raise ConfigError(
            f"gradient_merge.k_steps={merge.k_steps} conflicts with {flag_name}={flag}. Set the "
            "accumulation in one place."
        )
    return merge.k_steps
