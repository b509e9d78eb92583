"""What the tests' ranks and programs need, imported once in the server that forks them.

Nothing here may start a thread or touch CUDA, which a fork would not survive.
"""

import contextlib
import gc
import importlib
import os
import pkgutil

gc.disable()  # collecting during the imports finds little, and takes a second

# An optimizer's first step imports Dynamo.
for name in ["pytest", "torch._dynamo", "tests.harness"]:
    importlib.import_module(name)

# The package loads some modules on first use: the CPU kernels, sharding, Accelerate's classes.
package = importlib.import_module("lightning_rtx")
for module in pkgutil.walk_packages(package.__path__, "lightning_rtx."):
    if not any(word in module.name for word in ("__main__", "cuda", "triton")):
        with contextlib.suppress(ImportError):  # the tests that need it then show the error
            importlib.import_module(module.name)

# A gloo thread that preempts the holder of its lock spins. Batch threads wait for their turn.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

gc.freeze()
gc.enable()
