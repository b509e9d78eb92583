"""A heartbeat between the ranks: which of them have come to a call, and which has failed first."""

from lightning_rtx._health.arrivals import Meeting
from lightning_rtx._health.at_exit import close_at_exit
from lightning_rtx._health.health import Health
from lightning_rtx._health.lending import NotYetError

__all__ = ["Health", "Meeting", "NotYetError", "close_at_exit"]
