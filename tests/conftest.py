"""Runs a test marked `ranks` on real processes.

`@pytest.mark.ranks(2, 4)` runs the test's body on every rank of a group of 2, and then of 4. The
body may take `rank` and `world_size`. A test that takes `device` also runs on CUDA where there is a
card, and one that takes `nccl_device` runs only there.
Groups stay alive between tests, since starting one costs seconds.
"""

import gc
import multiprocessing
import os

import pytest
import torch

from lightning_rtx.testing import _spawn
from lightning_rtx.testing._spawn import RankPool, pack

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("LIGHTNING_RTX_CONFIG", None)
torch.set_num_threads(1)

# Ranks are forked from a server that has done the imports, which take ten seconds.
if "forkserver" in multiprocessing.get_all_start_methods():
    multiprocessing.set_forkserver_preload(["tests.preload"])
    _spawn._START_METHOD = "forkserver"

NEEDS_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
_pools = {}


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker:
        metafunc.parametrize("world_size", marker.args, ids=lambda size: f"{size}ranks")
    if "device" in metafunc.fixturenames:
        routes = [
            pytest.param("cpu", "gloo", id="cpu"),
            pytest.param("cuda", "nccl", id="cuda", marks=NEEDS_GPU),
            pytest.param("cuda", "gloo", id="cuda-over-gloo", marks=NEEDS_GPU),
        ]
        metafunc.parametrize(("device", "backend"), routes if marker else routes[:2])
    if "nccl_device" in metafunc.fixturenames:
        route = pytest.param("cuda", "nccl", id="cuda", marks=NEEDS_GPU)
        metafunc.parametrize(("nccl_device", "backend"), [route])


@pytest.fixture(autouse=True)
def world_size():
    return 1


@pytest.fixture(autouse=True)
def backend():
    return "gloo"


@pytest.fixture
def rank():
    """Each process puts its own number here."""


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    given = pyfuncitem.funcargs
    arguments = {name: given[name] for name in pyfuncitem._fixtureinfo.argnames}
    size, backend = given["world_size"], given["backend"]
    cuda = backend == "nccl" or given.get("device") == "cuda"
    key = size, backend, cuda
    pool = _pools.pop(key, None) or RankPool(size, backend, cuda=cuda)  # one that fails ends itself
    pool.run(pack(_run_body, (pyfuncitem.obj, arguments)), timeout=200)
    if size > 4:  # rarely used, and each CUDA rank holds much memory
        pool.close()
    else:
        _pools[key] = pool
    return True


def _run_body(rank, body, arguments):
    torch.manual_seed(0)
    body(**(arguments | {"rank": rank} if "rank" in arguments else arguments))
    gc.collect()
    gc.freeze()  # Lightning collects at every teardown, which takes long in a large heap


def pytest_sessionfinish():
    while _pools:
        _pools.popitem()[1].kill()
