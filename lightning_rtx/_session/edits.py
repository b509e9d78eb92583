"""Notice what a script does to weights between steps, by their version counters."""

from collections import Counter
from collections.abc import Iterable

from torch import Tensor

from lightning_rtx._compat.autograd import version_of
from lightning_rtx._errors import ConfigError

_STEPS_PAST_US = 3


class Edits:
    """Tells an occasional edit, such as a load, from one that is part of training, such as a clamp.

    The outer momentum would carry an occasional edit on, and apply it more than once.
    """

    def __init__(self, window: int) -> None:
        self._window = window
        self._versions: dict[Tensor, int] = {}
        self._edited_at: dict[Tensor, int] = {}
        self._moves: Counter[Tensor] = Counter()

    @property
    def version(self) -> int:
        """A number that grows with each edit."""
        return sum(map(version_of, self._versions))

    def occasional(self, parameters: Iterable[Tensor], step: int) -> list[Tensor]:
        """Those that were edited since their last step, and not in the window before that."""
        return [
            parameter
            for parameter in self._edited(parameters)
            if self._edited_at.get(parameter, -self._window) + self._window <= step
        ]

    def _edited(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        versions = self._versions
        return [p for p in parameters if p in versions and versions[p] != version_of(p)]

    def before_step(self, parameters: Iterable[Tensor], step: int) -> None:
        self._edited_at.update(dict.fromkeys(self._edited(parameters), step))

    def after_step(self, parameters: Iterable[Tensor]) -> None:
        self._versions.update((parameter, version_of(parameter)) for parameter in parameters)

    def check_unmoved(self, named: Iterable[tuple[Tensor, str]]) -> None:
        """Raise if parameters that have gradients are being stepped out of our sight."""
        names = {parameter: name for parameter, name in named if parameter.grad is not None}
        for parameter in self._edited(names):
            self._moves[parameter] += 1
            if self._moves[parameter] >= _STEPS_PAST_US:
                raise ConfigError(
                    f"The parameter '{names[parameter].partition('.')[2]}' is stepped by an "
                    "optimizer that local_steps does not see, so the workers would never exchange "
                    "it. Step the optimizer that the front end gives back, or call scaler.step."
                )
        self.after_step(names)
