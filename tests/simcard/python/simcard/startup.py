"""Step in when torch is imported, so that a process that never needs it stays as it is."""

import ctypes
import importlib
import importlib.machinery
import os
import sys

from simcard import kernels


def install():
    sys.meta_path.insert(0, _Finder())
    sys.modules["triton"] = None  # so that libraries find none, and use plain torch


def _import_torch(execute, module):
    ctypes.CDLL(os.environ["SIMCARD_LIBRARY"])
    execute(module)
    for name in ("cuda", "cuda_only_ops", "nccl", "collectives"):
        importlib.import_module(f"simcard.{name}").install()


def _leave_empty(execute, module):
    """The module would register what a real card's library has, so plain torch runs instead."""


_IMPORTERS = {
    "torch": _import_torch,
    kernels.MODULE: kernels.import_module,
    "bitsandbytes.backends.cuda.ops": _leave_empty,
    "torchvision._meta_registrations": _leave_empty,
}
"""Each takes the call that would execute its module, and that module."""


class _Finder:
    def find_spec(self, name, path, target=None):
        if name not in _IMPORTERS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: _IMPORTERS[name](execute, module)
        return spec
