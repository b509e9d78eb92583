"""Recognise a DeepSpeed config, and translate it into our sections."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning_rtx._config.elasticity import ElasticityConfig
from lightning_rtx._config.sections import AmpConfig
from lightning_rtx._errors import ConfigError, ElasticityConfigError

DEFAULT_VERSION = 0.2
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_TELLTALE_KEYS = (
    *BATCH_KEYS,
    *("fp16", "bf16", "bfloat16", "zero_optimization", "optimizer", "scheduler"),
    *("gradient_clipping", "steps_per_print", "wall_clock_breakdown", "prescale_gradients"),
    *("activation_checkpointing", "zero_allow_untested_optimizer", "flops_profiler"),
)
_SCALE_FIELDS = {
    "loss_scale_window": "incr_every_n_steps",
    "hysteresis": "decr_every_n_nan_or_inf",
    "min_loss_scale": "min_loss_scaling",
}


def is_deepspeed(source: Mapping[str, Any], our_sections: Iterable[str]) -> bool:
    """Say whether `source` has a key that only DeepSpeed has. Raise if it has ours as well."""
    if not (theirs := [key for key in source if key in _TELLTALE_KEYS]):
        return False
    # DeepSpeed has an `elasticity` block too, and an `amp` block with the settings of Apex.
    amp = source.get("amp")
    is_apex = isinstance(amp, Mapping) and amp.keys().isdisjoint(AmpConfig.model_fields)
    shared = ("elasticity", "amp") if is_apex else ("elasticity",)
    if ours := [name for name in our_sections if name in source and name not in shared]:
        raise ConfigError(
            f"DeepSpeed's key '{theirs[0]}' is not allowed beside the section '{ours[0]}'. Keep "
            "to one format: RTXConfig.from_deepspeed(...).save(...) converts DeepSpeed's to ours."
        )
    return True


def translate(source: Mapping[str, Any], *, zero: bool) -> tuple[dict[str, Any], list[str]]:
    """Return our sections and the keys that have no counterpart. "auto" values are left out."""
    rest = {str(key): value for key, value in source.items()}
    sections: dict[str, Any] = {}
    left: list[str] = []
    if "elasticity" in rest:
        sections["elasticity"], left = read_elasticity(source)
        del rest["elasticity"]
    fp16, bf16 = _block(rest, "fp16"), _block(rest, "bfloat16") | _block(rest, "bf16")
    sections["amp"] = _amp(fp16, bf16)
    left += [f"fp16.{key}" for key in fp16] + [f"bf16.{key}" for key in bf16]
    if zero:
        block = _block(rest, "zero_optimization")
        sections |= _zero(block)
        left += [f"zero_optimization.{key}" for key in block]
    if not ("elasticity" in sections and sections["elasticity"].enabled):
        steps = rest.pop("gradient_accumulation_steps", "auto")
        if steps not in ("auto", 1):
            sections["gradient_merge"] = {"enable": True, "k_steps": steps}
    return sections, left + [key for key in rest if not (key in BATCH_KEYS and rest[key] == "auto")]


def read_elasticity(source: Mapping[str, Any]) -> tuple[ElasticityConfig, list[str]]:
    """Return the elasticity block and its unknown keys, which DeepSpeed ignores too."""
    block = source["elasticity"]
    if not isinstance(block, Mapping):
        raise ElasticityConfigError(f"elasticity={block!r} is not allowed: give a mapping.")
    known: dict[str, Any] = {
        key: value for key, value in block.items() if key in ElasticityConfig.model_fields
    }
    known.setdefault("version", DEFAULT_VERSION)
    config = ElasticityConfig(**known)
    beside = [key for key in BATCH_KEYS if source.get(key, "auto") != "auto"]
    if beside and config.enabled and not config.ignore_non_elastic_batch_info:
        raise ElasticityConfigError(
            f"{beside[0]}={source[beside[0]]!r} is not allowed beside elasticity, which sets the "
            "batch itself. Remove it, or set elasticity.ignore_non_elastic_batch_info."
        )
    return config, [f"elasticity.{key}" for key in block if key not in known]


def _block(source: dict[str, Any], name: str) -> dict[str, Any]:
    block = source.pop(name, {})
    if not isinstance(block, Mapping):
        raise ConfigError(f"{name}={block!r} is not allowed: give a mapping.")
    return {key: value for key, value in block.items() if value != "auto" or key == "enabled"}


def _zero(block: dict[str, Any]) -> dict[str, Any]:
    """Build the sections `sharding` and `offload`, and remove the keys that they use."""
    stage, offload = block.pop("stage", 0), _block(block, "offload_optimizer")
    device = offload.pop("device", "cpu" if block.pop("cpu_offload", False) else "none")
    if device not in ("cpu", "none", None):
        raise ConfigError(
            f"zero_optimization.offload_optimizer.device={device!r} is not allowed: the "
            "optimizer's state can be offloaded to 'cpu' alone."
        )
    block.update({f"offload_optimizer.{key}": key for key in offload.keys() - {"pin_memory"}})
    if stage in (0, "0"):  # DeepSpeed then offloads nothing either
        return {}
    sharding = {"enable": True, "stage": stage, "enable_overlap": block.pop("overlap_comm", False)}
    return {"sharding": sharding, "offload": {"enable": device == "cpu"}}


def _amp(fp16: dict[str, Any], bf16: dict[str, Any]) -> AmpConfig:
    """Build the `amp` section, and remove the keys that it uses from both blocks."""
    flags = [block.pop("enabled", False) for block in (fp16, bf16)]
    is_fp16, is_bf16 = (flag != "auto" and AmpConfig(enable=flag).enable for flag in flags)
    if is_fp16 and is_bf16:
        raise ConfigError("fp16 and bf16 are both enabled. Choose one.")
    amp = AmpConfig(enable=is_fp16 or is_bf16, dtype="bfloat16" if is_bf16 else "float16")
    if not is_fp16 and flags[0] != "auto":
        fp16.clear()
        return amp
    for key, field in _SCALE_FIELDS.items():
        if fp16.get(key) != 0:  # our fields have no counterpart for 0
            setattr(amp, field, fp16.pop(key, getattr(amp, field)))
    amp.consecutive_overflows = fp16.pop("consecutive_hysteresis", False)
    # Once its hysteresis is spent, DeepSpeed halves the scale at every overflow until it next
    # grows. Our count restarts at each move, so we halve twice to come down as fast.
    is_slower = amp.decr_every_n_nan_or_inf > 1 and not amp.consecutive_overflows
    amp.decr_ratio = 0.25 if is_slower else 0.5
    fixed, power = fp16.pop("loss_scale", 0), fp16.pop("initial_scale_power", 16)
    if not isinstance(power, int | float) or not 0 <= power <= 127:
        raise ConfigError(f"fp16.initial_scale_power={power!r} is not allowed: give 0 to 127.")
    amp.use_dynamic_loss_scaling = fixed == 0
    amp.init_loss_scaling = 2.0**power if fixed == 0 else fixed
    amp.min_loss_scaling = min(amp.min_loss_scaling, amp.init_loss_scaling)
    amp.max_loss_scaling = max(amp.max_loss_scaling, amp.init_loss_scaling)
    return amp
