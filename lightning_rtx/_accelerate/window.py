"""Where a script's loop is within a step."""

from accelerate.state import GradientState

from lightning_rtx._accelerate import loader
from lightning_rtx._data.cursor import Cursor


class Window:
    """Under elasticity the place in the data says when to step, and otherwise Accelerate does."""

    def __init__(self) -> None:
        self.micro_batches = 0
        """Of this step: all that it has under elasticity, else those so far."""
        self._state = GradientState()
        self._uses_accumulate = False
        # These two follow a loader that `skip_first_batches` has made, which moves no cursor.
        self._has_advanced = self._is_skipping = False

    def enter_accumulate(self, cursor: Cursor | None) -> bool:
        """Gives whether the cursor has decided."""
        self.micro_batches = 1 + self.micro_batches * (not self._state.sync_gradients)
        self._has_advanced, self._uses_accumulate = False, True
        return self._follow(cursor)

    def enter_backward(self, cursor: Cursor | None) -> bool:
        is_elastic = self._follow(cursor)
        self._has_advanced &= self._uses_accumulate  # without which each backward is a batch
        return is_elastic

    def end_step(self, cursor: Cursor | None) -> None:
        self._has_advanced = False
        if self._is_skipping and cursor and self._state.end_of_dataloader:
            cursor.set_epoch(cursor.epoch + 1)

    def _follow(self, cursor: Cursor | None) -> bool:
        if cursor and not self._has_advanced:
            self._has_advanced, self._is_skipping = True, loader.advance_if_skipping()
        if cursor is None or cursor.index is None:
            return False
        self._state._set_sync_gradients(cursor.closes_step)
        self.micro_batches = len(cursor.window)
        return True
