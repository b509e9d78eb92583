"""Compile the Triton kernel for the given compute capabilities, and print facts about it.

The arguments are the number of cards to compile each format for, and the cards.

A program of its own, because Triton cannot compile in a process where it interprets. Its workers
are forked, so that torch and Triton are imported once.
"""

import itertools
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key

from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs import DTYPES, cuda_kernels
from lightning_rtx._comm.codecs.cuda_kernels import TritonKernels
from lightning_rtx._comm.codecs.wire import EXACT, Message, Mix, Op
from tests.codecs.test_codecs import FORMATS


def compile_format(job):
    """Compile each pass of one format for one card, and describe the variants that this makes."""
    card, codec, dtype = job
    driver.get_current_target.return_value = GPUTarget("cuda", card, 32)
    cuda_kernels.run.device_caches.clear()
    for shape, start, mix in [
        ((256, 128), 0, Mix()),
        ((131, 7), 1, Mix(0.5, 0.25, 0.75, 16, 3, 32)),
    ]:
        layout = tiling.tensor_layout(shape, codec)
        message = Message.of(tiling.chunks([layout], 1, dtype.itemsize)[0], dtype.itemsize)
        kernel = TritonKernels().bind(message, dtype, torch.device("cpu"))
        data = torch.zeros(start + layout.numel, dtype=dtype)[start:]
        wire = torch.zeros(message.nbytes, dtype=torch.uint8)
        for op in Op:
            kernel(op, mix, data, wire, wire)
    return [
        {
            "card": kernel.metadata.target.arch,
            "variant": f"{kernel.src.signature['data']} {kernel.src.constants}",
            "binary": len(kernel.asm["cubin"]),
            "shared": kernel.metadata.shared,
            "vectors": "st.global.v" in kernel.asm["ptx"],
            "flushes": ".ftz" in kernel.asm["ptx"],
        }
        for kernel in cuda_kernels.run.device_caches[0][0].values()
    ]


def compile_only(self, *args, warmup, **kwargs):
    return launch(self, *args, warmup=True, **kwargs)


if __name__ == "__main__":
    driver = mock.Mock()
    driver.get_current_device.return_value = driver.get_current_stream.return_value = 0
    triton.runtime.driver.set_active(driver)
    launch, triton.JITFunction.run = triton.JITFunction.run, compile_only
    triton_key()  # hashes all of Triton, which each worker would otherwise do
    formats = [*FORMATS, *((EXACT, dtype) for dtype in DTYPES)]
    formats = [each for each in formats if TritonKernels().supports(each[0])]
    # The slow formats come first, so that the workers finish together.
    cards_each, *cards = map(int, sys.argv[1:])
    turns = itertools.cycle(cards)
    jobs = [(next(turns), *each) for each in formats for _ in range(cards_each)]
    workers = min(len(os.sched_getaffinity(0)), 8)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        variants = [variant for found in pool.map(compile_format, jobs) for variant in found]
    print(json.dumps({"formats": len(formats), "variants": variants}))
