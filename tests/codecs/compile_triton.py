"""Compile the Triton kernel for some compute capabilities, and print facts about it as JSON.

A program of its own, because Triton cannot compile in a process where it interprets. Its workers
are forked, so that torch and Triton are imported once.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs import DTYPES
from lightning_rtx._comm.codecs.cuda_kernels import TritonKernels
from lightning_rtx._comm.codecs.feedback import Feedback, residual_dtype
from lightning_rtx._comm.codecs.formats import INT8
from lightning_rtx._comm.codecs.wire import EXACT, Message, Mix, Op
from tests.codecs.test_codecs import FORMATS

compiled = {}
"""Each variant that the launches of one job have used, with its dtype, codec and pass."""


def compile_format(job):
    """Compile each pass of one format for one card, and describe the variants that this makes."""
    card, codec, dtype = job
    driver.get_current_device.return_value = card  # each device has its own variants
    driver.get_current_target.return_value = GPUTarget("cuda", card, 32)
    compiled.clear()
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
            if codec.is_lossy and op is not Op.DECODE:
                residuals = torch.zeros(len(data), dtype=residual_dtype(dtype))
                kernel(op, mix, data, wire, wire, Feedback(residuals, 1, 0.5))
    return [
        {
            "card": kernel.metadata.target.arch,
            "variant": variant,
            "binary": len(kernel.asm["cubin"]),
            "shared": kernel.metadata.shared,
            "vectors": "st.global.v" in kernel.asm["ptx"],
            "flushes": sorted(set(re.findall(r"[\w.]+\.ftz[\w.]*", kernel.asm["ptx"]))),
        }
        for kernel, variant in compiled.items()
    ]


def compile_only(self, *args, warmup, **kwargs):
    data, op, codec, has_feedback = args[1], *args[-3:]
    variant = f"{data.dtype} {codec} {Op(op).name}{' with feedback' * has_feedback}"
    compiled[launch(self, *args, warmup=True, **kwargs)] = variant


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", type=int, nargs="+", help="such as 86")
    parser.add_argument("--cards-each", type=int, default=1, help="the cards take turns")
    parser.add_argument("--default-only", action="store_true", help="only int8 and exact, for fp32")
    options = parser.parse_args()
    driver = mock.Mock()
    driver.get_current_stream.return_value = 0
    triton.runtime.driver.set_active(driver)
    launch, triton.JITFunction.run = triton.JITFunction.run, compile_only
    # The slow formats come first, so that the workers finish together.
    formats = [*FORMATS, *((EXACT, dtype) for dtype in DTYPES)]
    formats = [each for each in formats if TritonKernels().supports(each[0])]
    if options.default_only:
        formats = [(INT8, torch.float32), (EXACT, torch.float32)]
    turns = itertools.cycle(options.cards)
    jobs = [(next(turns), *each) for each in formats for _ in range(options.cards_each)]
    workers = min(len(os.sched_getaffinity(0)), 8)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        variants = [variant for found in pool.map(compile_format, jobs) for variant in found]
    print(json.dumps({"formats": len(formats), "variants": variants}))
