"""One training run, under every front end."""

from lightning_rtx._session.session import Session
from lightning_rtx._session.state import RunState
from lightning_rtx._session.world import World

__all__ = ["RunState", "Session", "World"]
