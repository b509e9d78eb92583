"""Launch the Triton codec as far as is possible without a card, and print what got compiled.

A program of its own, because Triton cannot compile in a process where it interprets.
"""

import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs import cuda_kernels
from lightning_rtx._comm.codecs.cuda import TritonCodec
from lightning_rtx._comm.codecs.format import Kind, Message, Mix, Op
from lightning_rtx._comm.codecs.interface import DTYPES
from tests.codecs.test_codecs import FORMATS


def compile_all(capability, formats):
    driver = mock.Mock()
    driver.get_current_device.return_value = driver.get_current_stream.return_value = 0
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        return run(self, *args, warmup=True, **kwargs)

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        for kind, dtype in formats:
            for shape, start, mix in [((256, 128), 0, Mix()), ((131, 7), 1, Mix(0.5, 0.25, 0.75))]:
                layout = tiling.tensor_layout(shape, kind)
                message = Message.of(tiling.chunks([layout], 1, dtype.itemsize)[0], dtype.itemsize)
                kernel = TritonCodec().bind(message, dtype, torch.device("cpu"))
                data = torch.zeros(start + layout.numel, dtype=dtype)[start:]
                wire = torch.zeros(message.nbytes, dtype=torch.uint8)
                for op in Op:
                    kernel(op, mix, data, wire, wire)
    return cuda_kernels.run.device_caches[0][0].values()


if __name__ == "__main__":
    capability, part, parts = map(int, sys.argv[1:])
    formats = [*FORMATS, *((Kind.EXACT, dtype) for dtype in DTYPES)]
    for kernel in compile_all(capability, formats[part::parts]):
        ptx = kernel.asm["ptx"]
        facts = {
            "variant": f"{kernel.src.signature['data']} {kernel.src.constants}",
            "binary": len(kernel.asm["cubin"]),
            "shared": kernel.metadata.shared,
            "vectors": "st.global.v" in ptx,
            "flushes": ".ftz" in ptx,
        }
        print(json.dumps(facts))
