"""Local steps: workers train apart, and exchange the changes in their weights now and then."""

from lightning_rtx._local_steps.extension import LocalSteps, check_local_steps
from lightning_rtx._local_steps.workers import Workers

__all__ = ["LocalSteps", "Workers", "check_local_steps"]
