"""The amp section applied to a model: which weights are half, and who casts its ops."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from lightning_rtx._config import CASTING_FIELDS, AmpConfig, changed
from lightning_rtx._errors import ConfigError
from lightning_rtx._transforms import names
from lightning_rtx._transforms.casts import HALVES, Casts

_DTYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
_GUARDS = {torch.float16: "use_fp16_guard", torch.bfloat16: "use_bf16_guard"}
_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_STAY_FP32 = (*_NORMS, nn.utils.parametrize.ParametrizationList)  # autocast knows few of its ops


class Amp:
    """Outside mixed precision the section is off, and all of this does nothing."""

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
        """In fp16 itself, unscaled gradients and Adam's epsilon would be zero."""
        return self.level == "o2" or (self.level == "o3" and self.dtype == torch.float16)

    def apply(
        self, model: nn.Module, others: Sequence[nn.Module], undo: ExitStack
    ) -> dict[Tensor, Tensor]:
        """Gives each parameter that has become half, with its values from before."""
        wide = self._black_parameters(model, others, undo)
        before: dict[Tensor, Tensor] = {}
        if self.level == "o1":
            return before
        wide |= {p for m in model.modules() if isinstance(m, _STAY_FP32) for p in m.parameters()}
        for parameter in model.parameters():
            if parameter.dtype in (torch.float32, *HALVES):
                if parameter not in wide:
                    before[parameter] = parameter.data
                retype(
                    parameter, parameter.data.to(torch.float32 if parameter in wide else self.dtype)
                )
        return before

    def _black_parameters(
        self, model: nn.Module, others: Sequence[nn.Module], undo: ExitStack
    ) -> set[Tensor]:
        if self.casts is None or not self.config.custom_black_varnames:
            return set()
        parts = names.submodules(model) | dict(model.named_parameters(remove_duplicate=False))
        chosen = names.select(
            "amp.custom_black_varnames", self.config.custom_black_varnames, parts, others
        )
        modules = [part for part in chosen if isinstance(part, nn.Module)]
        wide: set[Tensor] = {part for part in chosen if isinstance(part, Tensor)}
        wide |= {parameter for module in modules for parameter in module.parameters()}
        slots = [
            (module._parameters, name)
            for module in model.modules()
            for name, parameter in module._parameters.items()
            if parameter in wide
        ]
        undo.enter_context(self.casts.keep_wide(names.outermost(modules), slots))
        return wide


def retype(parameter: Tensor, values: Tensor) -> None:
    """Never under a live DDP, whose hooks would be lost with the parameter's accumulator."""
    if values.dtype != parameter.dtype:
        parameter.grad = None
    parameter.data = values
