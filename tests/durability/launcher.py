"""Start a script's ranks as torchrun does, in sessions of their own, and see how each one ends."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from tests.harness.threads import noting_our_threads
from tests.package.scripts import START_METHOD, free_port


@dataclass
class Ending:
    """How a rank has ended. The `code` of one that had to be killed is None."""

    code: int | None
    log: str
    result: object = None
    error: str = ""
    threads: tuple = ()
    """Those that the package had started, and that were left when the script returned."""
    time: float = 0.0
    """When the script returned or raised."""

    def __repr__(self):
        return f"exit code {self.code}: {self.error}\n{self.log[-4000:]}"


def launch(size, script, *arguments, limit=60, thaws=False, **environment):
    """Nobody ends the survivors of a failure. A rank that has stopped is continued, or killed last.

    It asserts that no process of the ranks' sessions is left.
    """
    environment |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size))
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": "1", "OMP_NUM_THREADS": "1"}
    context, job = multiprocessing.get_context(START_METHOD), pickle.dumps((script, arguments))
    with tempfile.TemporaryDirectory() as name:
        logs = Path(name)
        ranks = [
            context.Process(target=_run, args=(rank, job, environment, logs))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        codes = _wait(ranks, limit, thaws)
        _assert_none_left({process.pid for process in ranks})
        return [_ending(logs, rank, code) for rank, code in enumerate(codes)]


def _wait(ranks, limit, thaws):
    deadline = time.monotonic() + limit
    while (running := [p for p in ranks if p.is_alive()]) and time.monotonic() < deadline:
        time.sleep(0.02)
        with contextlib.suppress(psutil.NoSuchProcess):
            stopped = [p for p in running if psutil.Process(p.pid).status() == "stopped"]
            for process in stopped if thaws or stopped == running else ():
                time.sleep(0.5 * thaws)
                os.kill(process.pid, signal.SIGCONT if thaws else signal.SIGKILL)
    codes = [process.exitcode for process in ranks]
    for process in running:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGUSR2)  # which logs its stack
            time.sleep(0.2)
        process.kill()
        process.join()
    return codes


def _assert_none_left(sessions):
    def is_left(process):
        with contextlib.suppress(psutil.Error, OSError):
            return os.getsid(process.pid) in sessions and process.status() != "zombie"

    _, alive = psutil.wait_procs(list(filter(is_left, psutil.process_iter())), timeout=0.1)
    deadline = time.monotonic() + 10
    while (alive := list(filter(is_left, alive))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not alive


def _ending(logs, rank, code):
    path = logs / f"outcome{rank}"
    outcome = torch.load(path, "cpu", weights_only=False) if path.exists() else {}
    return Ending(code, (logs / f"log{rank}").read_text(), **outcome)


def _run(rank, job, environment, logs):
    import faulthandler

    os.setsid()
    with (logs / f"log{rank}").open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    faulthandler.register(signal.SIGUSR2, 2)
    multiprocessing.set_start_method("fork", force=True)  # as in a process of its own
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    script, arguments = pickle.loads(job)
    try:
        with noting_our_threads() as started:
            result = script(*arguments)
        sys.setprofile(None)
        returned = time.time()
        outcome = {"result": result, "threads": _left_of(started), "time": returned}
    except BaseException as error:
        sys.setprofile(None)
        outcome = {"error": f"{type(error).__name__}: {error}"}
        raise
    finally:
        torch.save({"time": time.time()} | outcome, logs / f"draft{rank}")
        (logs / f"draft{rank}").rename(logs / f"outcome{rank}")


def _left_of(started):
    """With sharding, the heartbeat lasts until rank 0 has dropped its model and its optimizer."""
    for _ in range(30):
        left = tuple(name for thread, name in started.items() if thread in sys._current_frames())
        if not left:
            break
        gc.collect()
        time.sleep(0.1)
    return left


def weights_of(endings):
    """The first rank's result, from a launch that must have succeeded."""
    assert all(each.code == 0 and each.result is not None for each in endings), endings
    assert not any(each.threads for each in endings)
    return list(endings[0].result.values())


def partial_files(folder):
    """What a save has left that it should not have. A rank's own small files may stay."""
    found = (path for path in folder.rglob(".*") if "rtx" in path.name)
    return [path for path in found if not path.name.startswith((".rtx-files-", ".rtx-rank-"))]
