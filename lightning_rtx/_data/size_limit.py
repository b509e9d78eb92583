"""The micro-batch size that a rank keeps to after it has run out of memory. It uses no tensors."""

import math
from dataclasses import dataclass

_FIRST_PATIENCE = 200


@dataclass
class SizeLimit:
    """Halves the size at a failure, and doubles it again after many steps without one."""

    samples: int | None = None
    """The most in a micro-batch. With None, batches run as the loader gives them."""
    patience: int = _FIRST_PATIENCE
    """The steps after which a larger size is tried. A try that fails doubles them."""
    _largest_failed: int = 0
    _good_steps: int = 0
    _has_grown: bool = False

    def fail(self, samples: int) -> None:
        self.patience *= 1 + self._has_grown
        self._largest_failed = max(self._largest_failed, samples)
        self.samples, self._good_steps, self._has_grown = math.ceil(samples / 2), 0, False

    def count_good_step(self) -> None:
        self._good_steps += 1
        if self.samples and self._good_steps >= self.patience:
            self.samples = 2 * self.samples if 2 * self.samples < self._largest_failed else None
            self._good_steps, self._has_grown = 0, True

    def split(self, samples: int) -> list[range]:
        """Cut a batch evenly into the fewest parts that keep to the limit."""
        count = math.ceil(samples / self.samples) if self.samples and samples else 1
        return [range(i * samples // count, (i + 1) * samples // count) for i in range(count)]
