"""`RTXAccelerator`, in place of `accelerate.Accelerator`."""

from lightning_rtx._frontends.accelerate.accelerator import RTXAccelerator

__all__ = ["RTXAccelerator"]
