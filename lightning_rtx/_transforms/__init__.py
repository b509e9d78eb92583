"""Change how a model computes: amp's levels and lists, recompute, and quantisation."""

from lightning_rtx._transforms import qat
from lightning_rtx._transforms.amp import Amp
from lightning_rtx._transforms.casts import amp_guard
from lightning_rtx._transforms.model import ModelTransforms
from lightning_rtx._transforms.qat import export_quantized

__all__ = ["Amp", "ModelTransforms", "amp_guard", "export_quantized", "qat"]
