"""Runs a test marked `ranks` on real processes.

`@pytest.mark.ranks(2, 4)` runs the test's body on every rank of a group of 2, and then of 4. The
body may take `rank` and `world_size`. A test that takes `device` also runs on CUDA where there is a
card, and one that takes `nccl_device` runs only there. Under `tests/simcard/run` the cards are
simulated ones, and a test that is marked `simulated` needs those.
Groups stay alive between tests, in `tests/pools.py`.

torch and the package are imported inside the hooks, so that the process that only hands out tests
to the workers of pytest-xdist starts at once.
"""

import gc
import multiprocessing
import os
import zlib
from collections import defaultdict

import pytest

from tests.package.scripts import START_METHOD

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("LIGHTNING_RTX_CONFIG", None)

NEEDS_GPU = [pytest.mark.gpu]
STARTS_PROCESSES = {"durability", "elastic"}
"""In these folders, tests without the mark `ranks` start processes too."""
IS_SIMULATED = "SIMCARD_CARDS" in os.environ


@pytest.fixture(scope="session", autouse=True)
def _forked_ranks():
    """Most ranks are forked from a server that has done the imports, which take ten seconds."""
    import torch

    from lightning_rtx.testing import _spawn
    from tests import pools

    torch.set_num_threads(1)
    _spawn._START_METHOD = START_METHOD
    if START_METHOD == "forkserver":
        multiprocessing.set_forkserver_preload(["tests.preload"])
    gc.freeze()  # no later collection need look at what the imports made
    yield
    pools.end_all()


@pytest.fixture(autouse=True)
def _no_group_left():
    """A group in pytest's own process would break later tests, far from the one that made it."""
    import torch.distributed as dist

    yield
    assert not dist.is_initialized()


def pytest_addoption(parser):
    parser.addoption(
        "--one-case",
        action="store_true",
        help="Run one case of each parametrised test that uses other processes.",
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The test's name picks the case, so that not all tests run their first and simplest one."""
    if not config.getoption("--one-case"):
        return
    cases = defaultdict(list)
    for item in items:
        uses_ranks = item.get_closest_marker("ranks") or item.path.parent.name in STARTS_PROCESSES
        if uses_ranks and not item.get_closest_marker("all_cases"):
            cases[item.path, item.originalname].append(item)
    left_out = set()
    for (_, name), found in cases.items():
        del found[zlib.crc32(name.encode()) % len(found)]
        left_out.update(found)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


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
def movable_ranks(backend):
    """For a test that gives its ranks other local ranks, and so other cards."""
    if backend == "nccl":
        pytest.skip("an NCCL group keeps the card on which it was first used")


@pytest.fixture
def rank():
    """Each process puts its own number here."""


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    from tests.pools import on_ranks

    given = pyfuncitem.funcargs
    arguments = {name: given[name] for name in pyfuncitem._fixtureinfo.argnames}
    size, backend = given["world_size"], given["backend"]
    cuda = backend == "nccl" or given.get("device") == "cuda"
    on_ranks(size, _run_body, pyfuncitem.obj, arguments, backend=backend, cuda=cuda)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """In the oldest environment, a listed test is skipped if a version is why it is refused."""
    try:
        return (yield)
    except Exception as error:
        if os.environ.get("RTX_TESTS_OLDEST"):
            from tests.versions import is_expected_refusal

            if is_expected_refusal(item.nodeid, error):
                pytest.skip("its feature needs a later version")
        raise


def _run_body(body, arguments):
    body(**(arguments | {"rank": int(os.environ["RANK"])} if "rank" in arguments else arguments))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("simulated") and not IS_SIMULATED:
        pytest.skip("needs simulated cards: run it under tests/simcard/run")
