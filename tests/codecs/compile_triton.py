"""Compile every variant of the Triton kernel for one card, and print a JSON line for each.

A program of its own, because Triton cannot compile in a process where it interprets.
"""

import json
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lightning_rtx._ring.codecs import cuda_kernels
from lightning_rtx._ring.codecs.format import Op


def build(capability, dtype, op, aligned):
    pointers = {"table": "*i64", "data": f"*{dtype}", "source": "*u8", "target": "*u8"}
    signature = dict.fromkeys(cuda_kernels.run.arg_names, "fp32") | pointers | {"OP": "constexpr"}
    # What a launch finds out about its pointers.
    hints = {(i,): [["tt.divisibility", 16]] for i in range(4) if aligned or i != 1}
    source = ASTSource(cuda_kernels.run, signature, {"OP": int(op)}, hints)
    return triton.compile(source, GPUTarget("cuda", capability, 32), cuda_kernels.OPTIONS)


if __name__ == "__main__":
    for dtype in ("fp32", "fp16", "i16", "fp64"):
        for op in Op:
            kernel = build(int(sys.argv[1]), dtype, op, aligned=True)
            ptx = kernel.asm["ptx"]
            facts = {
                "variant": f"{dtype} {op.name}",
                "binary": len(kernel.asm["cubin"]),
                "shared": kernel.metadata.shared,
                "vector_loads": "ld.global.v4" in ptx or "ld.global.v2.b64" in ptx,
                "flushes": ".ftz" in ptx,
            }
            print(json.dumps(facts), flush=True)
