"""Run a function on real ranks, and bring back results, tracebacks or a timeout."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from typing_extensions import Self

from lightning_rtx._errors import ConfigError, RTXError
from lightning_rtx.testing._cards import claim_card

T = TypeVar("T")
DEFAULT_TIMEOUT = 300.0
_START_METHOD = "spawn"
_GRACE_SECONDS = 1.0
_CAN_SHOW_STACKS = sys.platform != "win32"


class RankError(RTXError, RuntimeError):
    """A rank raised an exception, or its process died."""


class RankTimeoutError(RTXError, TimeoutError):
    """Some ranks did not finish in time."""


def spawn(
    fn: Callable[..., T],
    world_size: int,
    *args: Any,
    timeout: float = DEFAULT_TIMEOUT,
    backend: str = "gloo",
) -> list[T]:
    """Call `fn(rank, *args)` on each rank of a new process group, and return their results.

    `fn`, `args` and the results must be picklable. If a rank raises or dies, this raises a
    `RuntimeError` with its traceback. After `timeout` seconds it raises a `TimeoutError` that shows
    where each rank stands. No process outlives the call. With `backend="nccl"` each rank gets a
    card, or all share the first if there are too few.
    """
    job = pack(fn, args)
    with RankPool(world_size, backend, cuda="nccl" in backend) as pool:
        return pool.run(job, timeout)


def pack(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    """Pickle a call by value. The pickler of multiprocessing would let ranks share tensors."""
    try:
        return pickle.dumps((fn, args))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"The function and its arguments must be picklable to reach the ranks: {error}. Define "
            "functions and classes at the top level of a module, and use functools.partial."
        ) from error


class RankPool:
    """The processes of one process group. They run job after job, and a failure ends them all."""

    def __init__(self, world_size: int, backend: str = "gloo", *, cuda: bool = False) -> None:
        if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
            raise ConfigError(f"world_size={world_size!r} is not allowed: give a positive integer.")
        self._folder = tempfile.TemporaryDirectory(prefix="rtx-ranks-")
        self._pipes: list[Connection] = []
        self._processes: list[multiprocessing.process.BaseProcess] = []
        context: Any = multiprocessing.get_context(_START_METHOD)
        for rank in range(world_size):
            ours, theirs = context.Pipe()
            folder = Path(self._folder.name)
            join = partial(_join_group, rank, world_size, backend, cuda, folder)
            process = context.Process(target=_serve, args=(rank, join, folder, theirs))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, job: bytes, timeout: float) -> list[Any]:
        """Run a call made by `pack` on every rank, and give the results in rank order."""
        try:
            return self._run(job, timeout)
        except BaseException:
            self.kill()
            raise

    def _run(self, job: bytes, timeout: float) -> list[Any]:
        deadline = time.monotonic() + timeout
        # Through a file, because a pipe would block on a rank that never reads.
        Path(self._folder.name, "job").write_bytes(job)
        for pipe in self._pipes:
            with contextlib.suppress(OSError):  # a dead rank is reported below
                pipe.send(True)
        results: dict[int, Any] = {}
        failures: list[tuple[float, str]] = []
        running = dict(enumerate(self._pipes))
        while running and (left := deadline - time.monotonic()) > 0:
            wait(list(running.values()), min(left, _GRACE_SECONDS))
            for rank in [rank for rank in running if self._has_ended(rank)]:
                failed_at, value = self._outcome(rank)
                del running[rank]
                if failed_at is None:
                    results[rank] = value
                else:
                    failures.append((failed_at, value))
                    # The first to report may be a victim of the real cause, so hear the others.
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if failures:
            raise RankError("\n\n".join(text for _, text in sorted(failures)))
        if running:
            raise RankTimeoutError(
                f"Timeout: rank {', '.join(map(str, running))} did not finish within {timeout:g} s."
                + "".join(map(self._stack, running))
            )
        return [results[rank] for rank in sorted(results)]

    def _has_ended(self, rank: int) -> bool:
        return self._pipes[rank].poll() or not self._processes[rank].is_alive()

    def _outcome(self, rank: int) -> tuple[float | None, Any]:
        """Give the time and the text of the rank's failure, or None and its result."""
        with contextlib.suppress(EOFError, OSError):
            if self._pipes[rank].poll():
                outcome: tuple[float | None, Any] = pickle.loads(self._pipes[rank].recv_bytes())
                return outcome
        self._processes[rank].join(_GRACE_SECONDS)
        code = self._processes[rank].exitcode
        return 0.0, f"Rank {rank} died with exit code {code}.\n{self._dump(rank)}"

    def _stack(self, rank: int) -> str:
        pid = self._processes[rank].pid
        started = Path(self._folder.name, f"stack{rank}").exists()
        if not (_CAN_SHOW_STACKS and started and pid):
            return ""
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR2)
        time.sleep(0.2)
        return f"\n\nRank {rank} is here:\n{self._dump(rank)}"

    def _dump(self, rank: int) -> str:
        path = Path(self._folder.name, f"stack{rank}")
        return path.read_text(errors="replace") if path.exists() else ""

    def close(self) -> None:
        """Let the ranks leave their group, and kill those that take too long."""
        for pipe in self._pipes:
            pipe.close()
        deadline = time.monotonic() + 5 * _GRACE_SECONDS
        for process in self._processes:
            process.join(max(0, deadline - time.monotonic()))
        self.kill()

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _serve(rank: int, join: Callable[[], None], folder: Path, pipe: Connection) -> None:
    """Run jobs until the pipe closes. The group lasts as long, since peers may still read."""
    threading.Thread(target=_end_with_parent, name="rtx-parent", daemon=True).start()
    with (folder / f"stack{rank}").open("w") as stacks:
        faulthandler.enable(stacks)
        if _CAN_SHOW_STACKS:
            faulthandler.register(signal.SIGUSR2, stacks)
        with contextlib.suppress(EOFError):
            while pipe.recv():
                try:
                    if not dist.is_initialized():
                        join()
                    fn, args = pickle.loads((folder / "job").read_bytes())
                    reply = pickle.dumps((None, fn(rank, *args)))
                except BaseException:  # pytest's failures and SystemExit too
                    text = f"Rank {rank} failed:\n{traceback.format_exc()}"
                    reply = pickle.dumps((time.time(), text))
                sys.stdout.flush()
                pipe.send_bytes(reply)
    if dist.is_initialized():
        dist.destroy_process_group()


def _join_group(rank: int, world_size: int, backend: str, cuda: bool, folder: Path) -> None:
    # With these, a Trainer made inside a rank joins the group and starts no processes of its own.
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
    )
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if cuda:
        claim_card(rank, world_size)
    dist.init_process_group(
        backend, init_method=(folder / "store").as_uri(), rank=rank, world_size=world_size
    )


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
