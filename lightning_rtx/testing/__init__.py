"""Test distributed code on real ranks, and compare N cards with one."""

from lightning_rtx.testing._causes import Cause
from lightning_rtx.testing._parity import assert_loss_parity, compare_losses
from lightning_rtx.testing._spawn import spawn

__all__ = ["Cause", "assert_loss_parity", "compare_losses", "spawn"]
