"""How the loss scale moves. Pure."""

from dataclasses import dataclass, replace

from typing_extensions import Self

from lightning_rtx._config import AmpConfig


@dataclass(frozen=True)
class Scale:
    """The loss scale, with the counts that decide when it next grows or shrinks."""

    rule: AmpConfig
    value: float
    clean_steps: int = 0
    """The steps since the last overflow or the last move of the scale."""
    overflows: int = 0
    """The overflows since the last move. With `consecutive_overflows`, a clean step resets it."""

    @classmethod
    def start(cls, rule: AmpConfig) -> Self:
        return cls(rule, 1.0).moved_to(rule.init_loss_scaling)

    @property
    def is_active(self) -> bool:
        """Outside fp16 the scale is fixed at 1."""
        return self.rule.enable and self.rule.dtype == "float16"

    @property
    def can_shrink(self) -> bool:
        rule = self.rule
        return (
            self.is_active and rule.use_dynamic_loss_scaling and self.value > rule.min_loss_scaling
        )

    def moved_to(self, value: float) -> Self:
        bounded = min(max(value, self.rule.min_loss_scaling), self.rule.max_loss_scaling)
        return replace(self, value=bounded if self.is_active else 1.0, clean_steps=0, overflows=0)

    def adjust(self, overflowed: bool) -> Self:
        rule = self.rule
        if not (self.is_active and rule.use_dynamic_loss_scaling):
            return self
        if overflowed:
            if self.overflows + 1 >= rule.decr_every_n_nan_or_inf:
                return self.moved_to(self.value * rule.decr_ratio)
            return replace(self, clean_steps=0, overflows=self.overflows + 1)
        if self.clean_steps + 1 >= rule.incr_every_n_steps:
            return self.moved_to(self.value * rule.incr_ratio)
        overflows = 0 if rule.consecutive_overflows else self.overflows
        return replace(self, clean_steps=self.clean_steps + 1, overflows=overflows)
