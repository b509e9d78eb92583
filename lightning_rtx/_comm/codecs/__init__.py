"""The codecs, which are formats, and the choice of the kernels that read and write them.

`wire` defines a message and `formats` each codec. The kernels are in `reference` (plain torch),
`cpu_kernels` (Numba) and `cuda_kernels` (Triton). A library is imported only when it is needed.
"""

import functools
import warnings

import torch

from lightning_rtx._comm.codecs.compiling import announcing
from lightning_rtx._comm.codecs.formats import CODECS
from lightning_rtx._comm.codecs.protocols import Kernels
from lightning_rtx._comm.codecs.wire import EXACT, Codec, Op

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def codec_for(compression: str, dtype: torch.dtype) -> Codec:
    """Choose the named codec, unless it saves nothing or the values have 64 bits."""
    codec = CODECS[compression]
    return codec if codec.bits < 8 * dtype.itemsize < 64 else EXACT


def kernel_name(device: torch.device) -> str:
    """The name of the library whose kernels serve a device, such as "Numba"."""
    return _load(device).name


@functools.cache
def kernels_for(
    device: torch.device,
    codec: Codec,
    dtype: torch.dtype,
    ops: tuple[Op, ...] = tuple(Op),
    has_feedback: bool = False,
) -> Kernels:
    """Choose a device's compiled kernels if they run these passes rightly, else plain torch.

    A rank may fall back by itself, since all decoders give the same bits.
    """
    from lightning_rtx._comm.codecs.trial import try_kernels

    kernels = _load(device)
    if not kernels.supports(codec):
        return _fall_back(device, f"The {kernels.name} kernels do not implement {codec.name}")
    if kernels.name == "torch":
        return kernels
    try:
        # A message of exact tiles alone has a kernel of its own.
        with announcing(device):
            for each in dict.fromkeys([codec, EXACT]):
                try_kernels(kernels, device, each, dtype, ops)
            if has_feedback and codec.is_lossy:
                fed = set(ops) - {Op.DECODE}
                try_kernels(kernels, device, codec, dtype, fed, has_feedback=True)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a broken compiler raises errors of many types
        cause = f"{type(error).__name__}: {error}"
        return _fall_back(device, f"The {kernels.name} kernels have failed their check ({cause})")
    return kernels


@functools.cache
def _load(device: torch.device) -> Kernels:
    try:
        if device.type != "cuda":
            with announcing(device):
                from lightning_rtx._comm.codecs.cpu_kernels import NumbaKernels

            return NumbaKernels()
        from lightning_rtx._comm.codecs.cuda_kernels import TritonKernels

        kernels = TritonKernels()
        with announcing(device):
            kernels.try_out(device)
        return kernels
    except Exception as error:  # a broken compiler or driver raises errors of many types
        library = "Triton" if device.type == "cuda" else "Numba"
        cause = f"{type(error).__name__}: {error}"
        if device.type == "cuda":
            cause += "; on Windows, Triton comes as the package triton-windows"
        return _fall_back(device, f"The {library} kernels cannot be loaded ({cause})")


def _fall_back(device: torch.device, reason: str) -> Kernels:
    from lightning_rtx._comm.codecs.reference import TorchKernels

    warnings.warn(
        f"{reason}. The ring uses plain torch on {device} in their place, which is as accurate "
        "but about ten times slower.",
        stacklevel=1,
    )
    return TorchKernels()
