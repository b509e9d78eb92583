"""Tell the user if a run's gradients do not go through the ring, which then gains nothing."""

from lightning_rtx._session.models import Models
from lightning_rtx._session.start_line import say

_NO_MODEL = "no model with trained parameters has been prepared"
_NOT_CALLED = (
    "the script does not call the prepared model itself, after which DDP would average them. If it "
    "averages them by hand, ring.all_reduce would compress them"
)
_NO_SYNC = "each backward has run under no_sync"


class RingUse:
    """Looks after the first step, and again at the end of a run that has sent nothing so far."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._bytes_before: int | None = None
        self._steps = 0
        self._is_settled = False

    def before_backward(self) -> None:
        if self._bytes_before is None:
            self._bytes_before = self._bytes_sent()

    def before_end_of_batch(self) -> None:
        """A script may leave the exchange out of its first steps, so `no_sync` says nothing yet."""
        self._steps += 1
        if not (self._is_settled or self._models.ddp_sync.has_called_model):
            self._say_if_unused(_NOT_CALLED if self._models.ddp_sync.reducers else _NO_MODEL)

    def end_run(self) -> None:
        if self._steps and not self._is_settled:
            self._say_if_unused(_NO_SYNC)

    def _say_if_unused(self, reason: str) -> None:
        models, self._is_settled = self._models, True
        is_expected = models.config.ring.enable and (models.world.size or 1) > 1
        is_other_exchange = models.local_steps is not None or models.store.sharded is not None
        if not is_expected or is_other_exchange or self._bytes_sent() > (self._bytes_before or 0):
            return
        if models.world.comm().rank == 0:
            say(f"lightning-rtx: no gradient has gone through the ring, since {reason}.")

    def _bytes_sent(self) -> int:
        return self._models.ring.stats.bytes_sent if self._models.ring else 0
