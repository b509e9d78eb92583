"""Choose the kernels for a device. Each library is imported only by the device that needs it."""

import functools
import warnings

import torch

from lightning_rtx._comm.codecs.interface import Codec
from lightning_rtx._comm.codecs.reference import ReferenceCodec


@functools.cache
def codec_for(device: torch.device) -> Codec:
    library, load = ("Triton", _triton) if device.type == "cuda" else ("Numba", _numba)
    try:
        return load(device)
    except Exception as error:  # a broken compiler or driver raises errors of many types
        warnings.warn(
            f"The {library} kernels cannot be loaded ({type(error).__name__}: {error}). The ring "
            f"uses plain torch on {device} in their place, which is as accurate but about ten "
            "times slower.",
            stacklevel=1,
        )
        return ReferenceCodec()


def _numba(device: torch.device) -> Codec:
    from lightning_rtx._comm.codecs.cpu import NumbaCodec

    return NumbaCodec()


def _triton(device: torch.device) -> Codec:
    from lightning_rtx._comm.codecs.cuda import TritonCodec

    codec = TritonCodec()
    codec.try_out(device)
    return codec
