"""Each library's kernels, behind one interface that takes and gives CPU tensors."""

import functools
import math
import os

import pytest
import torch
from torch.nn.functional import pad

from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs import kernels_for
from lightning_rtx._comm.codecs.formats import INT8
from lightning_rtx._comm.codecs.reference import TorchKernels
from lightning_rtx._comm.codecs.wire import ALIGNMENT, EXACT, Message, Mix, Op
from tests.conftest import NEEDS_GPU

NEEDS_INTERPRETER = [
    pytest.mark.triton,
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="run `make test-triton`"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, on inf and NaN
]
BACKENDS = [
    pytest.param("torch"),
    pytest.param("Numba"),
    pytest.param("Triton", marks=NEEDS_INTERPRETER),
    pytest.param("torch-cuda", marks=NEEDS_GPU),
    pytest.param("Triton-cuda", marks=NEEDS_GPU),
]
_GUARD, _GUARD_BYTES = 0xA5, 256


def load(backend):
    name, _, card = backend.partition("-")
    device = torch.device(card or "cpu")
    if name == "torch":
        return TorchKernels(), device
    if backend == "Triton":
        from lightning_rtx._comm.codecs.cuda_kernels import TritonKernels

        _speed_up_interpreter()
        return TritonKernels(), device
    kernels = kernels_for(device, EXACT, torch.float32)
    assert kernels.name == name
    return kernels, device


@functools.cache
def _speed_up_interpreter():
    """Triton patches its language again at each call within a kernel. Once a launch will do."""
    from triton.runtime import interpreter

    stock, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__name__ == "run":  # a launch, at whose end the patches are undone
            patched.clear()
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return stock(function)

    interpreter._patch_lang = patch_once


class Bound:
    """One message over tensors that lie end to end."""

    def __init__(self, name, shapes, dtype=torch.float32, codec=INT8, message=None):
        kernels, self.device = load(name)
        layouts = [tiling.tensor_layout(shape, codec) for shape in shapes]
        tiles = tiling.chunks(layouts, 1, dtype.itemsize)[0]
        self.message = message or Message.of(tiles, dtype.itemsize)
        if not kernels.supports(self.message.codec):
            pytest.skip(f"{name} has no kernel for {self.message.codec.name}")
        self.numel, self.dtype = sum(map(math.prod, shapes)), dtype
        self.kernel = kernels.bind(self.message, dtype, self.device)

    def run(self, op, data, source=None, mix=Mix(), feedback=None):  # noqa: B008
        nbytes = mix.peers * mix.pitch or self.message.nbytes
        target = torch.full((nbytes + _GUARD_BYTES,), _GUARD, dtype=torch.uint8, device=self.device)
        data = data.flatten().to(self.device, copy=True)
        source = target.clone() if source is None else source.flatten().to(self.device, copy=True)
        moved = feedback and feedback._replace(residuals=feedback.residuals.to(self.device))
        self.kernel(op, mix, data, source, target, moved)
        if feedback:
            feedback.residuals.copy_(moved.residuals)
        assert (target[nbytes:] == _GUARD).all()
        return data.cpu(), target[:nbytes].cpu()

    def from_peers(self, versions, **fields):
        """The wire bytes of each peer's values, and the `Mix` that finds them."""
        pitch = -(-self.message.nbytes // ALIGNMENT) * ALIGNMENT
        wires = [pad(self.encode(each), (0, pitch - self.message.nbytes)) for each in versions]
        return torch.stack(wires), Mix(peers=len(wires), pitch=pitch, **fields)

    def encode(self, values):
        return self.run(Op.ENCODE, values)[1]

    def decode(self, wire):
        return self.run(Op.DECODE, torch.full((self.numel,), 7, dtype=self.dtype), wire)[0]

    def round_trip(self, values):
        return self.decode(self.encode(values)).view(values.shape)
