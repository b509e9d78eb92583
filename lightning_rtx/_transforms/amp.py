"""The amp section applied to a model: which weights are downcast, and which ops are cast."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from lightning_rtx._compat import require_version
from lightning_rtx._compat.modules import is_batch_or_instance_norm, parameter_dict
from lightning_rtx._config import CASTING_FIELDS, AmpConfig, changed
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.modules import HALF_TYPES, outermost, retype, select, submodules
from lightning_rtx._transforms.casts import Casts

_DTYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
_GUARDS = {torch.float16: "use_fp16_guard", torch.bfloat16: "use_bf16_guard"}
# Autocast knows few of a parametrization's ops.
_STAY_FP32 = nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.utils.parametrize.ParametrizationList


class Amp:
    """The amp section of one run, checked against its precision. Only a mixed one turns it on."""

    def __init__(self, config: AmpConfig, precision: str) -> None:
        given = [name for name in changed(config) if name in CASTING_FIELDS]
        if given and precision == "bf16-true":
            raise ConfigError(
                f"amp.{given[0]} cannot be used with the precision 'bf16-true', which casts no op. "
                "Use 'bf16-mixed'. With amp.level 'o3' its weights are bf16 too."
            )
        self.config, self.precision, self.dtype = config, precision, _DTYPES.get(precision)
        self.level = config.level if self.dtype else "o1"
        self.is_guarded = False
        self.casts: Casts | None = None
        if self.dtype is None:
            return
        if self.steps_in_fp32:  # for `Tensor.grad_dtype`
            require_version("torch", "2.10", f"amp.level={self.level!r} in {precision}")
        self.is_guarded = getattr(config, _GUARDS[self.dtype])
        if (config.use_fp16_guard or config.use_bf16_guard) and not self.is_guarded:
            other = next(name for name in _GUARDS.values() if name in given)
            raise ConfigError(
                f"amp.{other} cannot be used with the precision {precision!r}, which is of the "
                f"other half type. Set amp.{_GUARDS[self.dtype]}."
            )
        if set(given) - {"level"}:
            self.casts = Casts(config, self.dtype, is_guarded=self.is_guarded)

    @property
    def steps_in_fp32(self) -> bool:
        """Whether optimizers compute in fp32. In fp16, Adam's epsilon would be zero."""
        return self.level == "o2" or (self.level == "o3" and self.dtype == torch.float16)

    def apply(
        self, model: nn.Module, others: Sequence[nn.Module], undo: ExitStack
    ) -> dict[Tensor, Tensor]:
        """Downcast the model as the level says. Returns those parameters' former values."""
        fp32 = self._black_parameters(model, others, undo)
        before: dict[Tensor, Tensor] = {}
        if self.level == "o1":
            return before
        for module in model.modules():
            if isinstance(module, _STAY_FP32) or is_batch_or_instance_norm(module):
                fp32.update(module.parameters())
        for parameter in model.parameters():
            # bitsandbytes may keep packed 4-bit values in a tensor of a float type.
            is_packed = "quant_state" in vars(parameter)
            if parameter.dtype in (torch.float32, *HALF_TYPES) and not is_packed:
                if parameter not in fp32:
                    before[parameter] = parameter.data
                retype(
                    parameter, parameter.data.to(torch.float32 if parameter in fp32 else self.dtype)
                )
        return before

    def _black_parameters(
        self, model: nn.Module, others: Sequence[nn.Module], undo: ExitStack
    ) -> set[Tensor]:
        if self.casts is None or not self.config.custom_black_varnames:
            return set()
        parts = submodules(model) | dict(model.named_parameters(remove_duplicate=False))
        chosen = select(
            "amp.custom_black_varnames", self.config.custom_black_varnames, parts, others
        )
        modules = [part for part in chosen if isinstance(part, nn.Module)]
        fp32: set[Tensor] = {part for part in chosen if isinstance(part, Tensor)}
        fp32 |= {parameter for module in modules for parameter in module.parameters()}
        slots = [
            (parameter_dict(module), name)
            for module in model.modules()
            for name, parameter in parameter_dict(module).items()
            if parameter in fp32
        ]
        undo.enter_context(self.casts.keep_fp32(outermost(modules), slots))
        return fp32
