"""What a step needs to know of weights that are not plain fp32 replicas."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


class StepHooks:
    """This one keeps plain replicas, for which there is nothing to do."""

    shards = 1
    """How many ranks hold one copy of the gradients between them."""
    can_weigh_late = True
    """Each parameter gets its rank's own gradient, in a type with room for a large factor."""

    def barrier(self) -> None:
        """Between forward and backward. Afterwards, no rank waits for another's parameters."""

    def backward(self, *, is_empty: bool) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def end_micro_batch(self, *, keep: bool) -> None:
        """Say whether its forward counts."""

    def upcast(self, parameters: Sequence[Tensor]) -> None:
        """Before their gradients are unscaled where they lie."""

    def downcast(self, parameters: Sequence[Tensor]) -> None:
        """Before backward adds to their gradients again."""

    @property
    def steps_on_masters(self) -> bool:
        """Whether optimizers step on other tensors than those that they were given."""
        return False

    def step(self, optimizer: Optimizer, run: Callable[[], Any], multiplier: float) -> Any:
        """Where it `steps_on_masters`, it also multiplies the gradients by what is `multiplier`."""
        return run()

    def end_step(self, *, keep: bool) -> None:
        """After a step, or in place of one."""
