"""Groups of ranks that stay alive between tests.

Groups of two ranks on the CPU are spawned, as a launcher would start them. The others are forked,
which is quicker. Forked ranks share object ids and hashes, and so hide an order that uses those.
"""

import gc
import importlib
from unittest import mock

import psutil
import torch

from lightning_rtx._health import health
from lightning_rtx.testing import _spawn
from lightning_rtx.testing._spawn import RankPool, pack

_MOST_THREADS = 60
"""A gloo group that a test leaves open polls for ever. Beyond this, new ranks are cheaper."""
_pools = {}


def on_ranks(size, function, *arguments, backend="gloo", cuda=False):
    """Call `function(*arguments)` on each rank of a group of this size, and give their results."""
    key = size, backend, cuda
    pool = _pools.pop(key, None) or _start(size, backend, cuda)  # one that fails ends itself
    results, threads = zip(*pool.run(pack(_call, (function, arguments)), timeout=200), strict=True)
    # Large groups are rarely used, and each CUDA rank holds much memory.
    if size > 4 or max(threads) > _MOST_THREADS:
        pool.close() if cuda else pool.kill()
    else:
        _pools[key] = pool
    return list(results)


def _start(size, backend, cuda):
    method = "spawn" if size == 2 and not cuda else _spawn._START_METHOD
    with mock.patch.object(_spawn, "_START_METHOD", method):
        return RankPool(size, backend, cuda=cuda)


def _call(rank, function, arguments):
    importlib.import_module("tests.preload")
    torch.manual_seed(0)
    result = function(*arguments)
    for each in list(health._running):  # what is kept for rank 0 would be frozen below, for ever
        each.release_lender()
    gc.collect()
    if torch.cuda.is_initialized():
        # A simulated card reports memory that was freed too early only when it allocates again.
        torch.empty(1, device="cuda")
        torch.cuda.synchronize()
    gc.freeze()  # Lightning collects at every teardown, which takes long in a large heap
    return result, psutil.Process().num_threads()


def end_all():
    while _pools:
        _pools.popitem()[1].kill()
