"""Choose the kernels for a device. Each library is imported only by the device that needs it."""

import functools
import warnings

from lightning_rtx._ring.codecs.interface import Codec
from lightning_rtx._ring.codecs.reference import ReferenceCodec


@functools.cache
def codec_for(device_type: str) -> Codec:
    try:
        from lightning_rtx._ring.codecs.cpu import NumbaCodec

        return NumbaCodec()
    except ImportError as error:
        warnings.warn(
            f"The fast {device_type} kernels cannot be loaded ({error}). The ring uses plain torch "
            "in their place, which is as accurate but about ten times slower.",
            stacklevel=1,
        )
        return ReferenceCodec()
