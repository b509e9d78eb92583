"""One training run, under every front end."""

from lightning_rtx._session.models import World
from lightning_rtx._session.session import Session
from lightning_rtx._session.state import RunState

__all__ = ["RunState", "Session", "World"]
