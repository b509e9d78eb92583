"""Measure the link, on local ranks or on torchrun's, within a time limit."""

import concurrent.futures
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from lightning_rtx._comm.codecs import formats
from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.helper_thread import HelperThread
from lightning_rtx._comm.timeouts import duration
from lightning_rtx._errors import ConfigError
from lightning_rtx._frontends.ring import Ring
from lightning_rtx.testing._spawn import RankError, RankPool, RankTimeoutError, pack

Say = Callable[[str], None]
CODECS = tuple(sorted(formats.CODECS, key=lambda name: -(formats.CODECS[name].bits or 32)))
BACKEND, BF16_HOOK = "backend", "bf16_hook"
_WIDTH, _PRODUCTS, _PRODUCT_SECONDS = 1024, 50, 3.0


@dataclass(frozen=True)
class Setup:
    """The device type, the backend and the number of ranks that a measurement runs on."""

    device: str
    backend: str
    ranks: int
    machines: int = 1

    @classmethod
    def choose(cls, device: str | None, backend: str | None, ranks: int | None) -> "Setup":
        cards = torch.cuda.device_count()
        device = device or ("cuda" if cards else "cpu")
        backend = backend or ("nccl" if device == "cuda" and dist.is_nccl_available() else "gloo")
        if (device, backend) not in [("cpu", "gloo"), ("cuda", "gloo"), ("cuda", "nccl")]:
            raise ConfigError(
                f"--device {device} --backend {backend} is not allowed: give cpu with gloo, or "
                "cuda with nccl or gloo."
            )
        if device == "cuda" and not cards:
            raise ConfigError("--device cuda is not allowed: torch sees no card.")
        if not dist.is_torchelastic_launched():
            return cls(device, backend, ranks or (max(2, cards) if device == "cuda" else 2))
        launched = int(os.environ["WORLD_SIZE"])
        if launched < 2 or ranks not in (None, launched):
            raise ConfigError(
                f"torchrun has started {launched} rank(s). Start at least 2, and leave --ranks out."
            )
        return cls(device, backend, launched, int(os.getenv("GROUP_WORLD_SIZE", 1)))


@dataclass(frozen=True)
class Measurement:
    """The result of a job on the ranks, or the fault that ended it."""

    result: Any = None
    stage: str = ""
    """The stage that the job was in when it failed."""
    fault: str | None = None
    has_hung: bool = False


def is_main_process() -> bool:
    """Say whether this process prints the results. Under torchrun only rank 0 does."""
    return not dist.is_torchelastic_launched() or os.environ["RANK"] == "0"


def run(job: Callable[..., Any], setup: Setup, limit: float, *args: Any) -> Measurement:
    """Call `job(device, say, *args)` on every rank. The job names each stage to `say`."""
    with tempfile.TemporaryDirectory(prefix="rtx-stage-") as folder:
        stage = Path(folder, "stage")
        _Progress(stage, is_main_process())(f"starting {setup.ranks} ranks")
        launch = _under_torchrun if dist.is_torchelastic_launched() else _locally
        try:
            return Measurement(launch(setup, limit, (job, setup, stage, *args)))
        except TimeoutError:
            return Measurement(None, stage.read_text(), f"no end within {limit:g} s", has_hung=True)
        except RankError as error:
            return Measurement(None, stage.read_text(), _last_lines(str(error)))


def leave(status: int, outcome: Measurement) -> NoReturn:
    """Exit with `status`, and do not wait for a thread that may hang in the transport."""
    if outcome.fault and dist.is_torchelastic_launched():
        sys.stdout.flush()
        os._exit(status)
    raise SystemExit(status)


@dataclass(frozen=True)
class _Progress:
    """Prints the stage that begins, and writes it to a file that outlives a hung rank."""

    path: Path
    is_shown: bool

    def __call__(self, stage: str) -> None:
        if self.is_shown:
            print(f"... {stage}", file=sys.stderr, flush=True)
        if self.is_shown or dist.is_torchelastic_launched():
            self.path.write_text(stage)


def _serve(rank: int, job: Callable[..., Any], setup: Setup, stage: Path, *args: Any) -> Any:
    name = f"cuda:{torch.cuda.current_device()}" if setup.device == "cuda" else "cpu"
    return job(torch.device(name), _Progress(stage, rank == 0), *args)


def _locally(setup: Setup, limit: float, args: tuple[Any, ...]) -> Any:
    with RankPool(setup.ranks, setup.backend, cuda=setup.device == "cuda") as pool:
        return pool.run(pack(_serve, args), limit)[0]


def _under_torchrun(setup: Setup, limit: float, args: tuple[Any, ...]) -> Any:
    def work() -> Any:
        if setup.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        # Longer than our own limit, since NCCL's watchdog would end the process without a word.
        dist.init_process_group(setup.backend, timeout=duration(2 * limit))
        result = _serve(dist.get_rank(), *args)
        dist.barrier()
        dist.destroy_process_group()
        return result

    outcome = HelperThread().submit(work)
    if concurrent.futures.wait([outcome], limit).not_done:
        raise RankTimeoutError
    if error := outcome.exception():  # a finding, which the caller reports
        raise RankError(f"{type(error).__name__}: {error}")
    return outcome.result()


def _last_lines(tracebacks: str) -> str:
    """Return the error of the first rank that failed, without its traceback."""
    first = tracebacks.split("\n\nRank ")[0].strip()
    return first.splitlines()[-1 if "Traceback" in first else 0]


def seconds(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    """Time `call` on all ranks after a warm-up, and return the median of the slowest times."""
    finish = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    times = []
    for _ in range(1 + repeats):
        dist.barrier()
        finish()
        started = time.perf_counter()
        call()
        finish()
        times.append(time.perf_counter() - started)
    slowest = torch.tensor(times[1:], dtype=torch.float64, device=device)
    Communicator.of().all_reduce(slowest, "max")
    return statistics.median(slowest.tolist())


def gigaflops(device: torch.device) -> float:
    """This rank's speed at products of matrices, in the type that it would train in."""
    is_card = device.type == "cuda"
    side, dtype = (4096, torch.float16) if is_card else (512, torch.float32)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    times: list[float] = []
    dist.barrier()  # all compute at once, as in training, since cards share a power supply
    while len(times) < _PRODUCTS and sum(times[1:]) < _PRODUCT_SECONDS:
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * side**3 / statistics.median(times) / 1e9


def all_reduces(
    device: torch.device, say: Say, mib: float, repeats: int, ways: tuple[str, ...] = CODECS
) -> dict[str, dict[str, float]]:
    """Measure the time, speed-up and error of the backend's all-reduce, and of other `ways`.

    Each of those is a codec's name, or `BF16_HOOK`.
    """
    rows = max(1, round(mib * 2**20 / 4 / _WIDTH))
    generator = torch.Generator().manual_seed(dist.get_rank())
    values = torch.randn(rows, _WIDTH, generator=generator).to(device)
    mean = values / dist.get_world_size()
    say(f"timing {dist.get_backend()}'s own all-reduce")
    backends = Communicator.of().all_reduce
    backends(mean)
    times = {BACKEND: seconds(partial(backends, torch.zeros_like(values)), device, repeats)}
    errors = {BACKEND: 0.0}

    def try_out(way: str, average: Callable[[torch.Tensor], object]) -> None:
        data = values.clone()
        average(data)
        errors[way] = float((data - mean).norm() / mean.norm())
        times[way] = seconds(partial(average, data), device, repeats)

    for way in ways:
        if way == BF16_HOOK:
            say("timing torch's bf16 hook")
            try_out(way, mean_in_bf16)
        else:
            say(f"timing the ring with compression {way}")
            with Ring(compression=way) as ring:
                try_out(way, ring.all_reduce)
    return {
        name: {
            "seconds": taken,
            "gigabytes_per_second": values.nbytes / taken / 1e9,
            "speedup": times[BACKEND] / taken,
            "relative_error": errors[name],
        }
        for name, taken in times.items()
    }


def mean_in_bf16(values: torch.Tensor) -> None:
    """Do to a tensor what torch's `bf16_compress_hook` does to a bucket."""
    halves = values.bfloat16().div_(dist.get_world_size())
    Communicator.of().all_reduce(halves)
    values.copy_(halves)


def damaged_ranks(device: torch.device) -> list[int]:
    """Send known values round the ring, and return the ranks at which they arrive wrong."""
    rank, size = dist.get_rank(), dist.get_world_size()
    where = device if dist.get_backend() == "nccl" else torch.device("cpu")

    def pattern(sender: int) -> torch.Tensor:
        return torch.arange(1 << 20, dtype=torch.int32) * 1021 + sender + 1

    received = torch.zeros(1 << 20, dtype=torch.int32, device=where)
    sending = dist.P2POp(dist.isend, pattern(rank).to(where), (rank + 1) % size)
    for work in dist.batch_isend_irecv(
        [sending, dist.P2POp(dist.irecv, received, (rank - 1) % size)]
    ):
        work.wait()
    is_intact = received.cpu().equal(pattern((rank - 1) % size))
    # Intact is sent as 1, so that a link that delivers only zeros cannot pass.
    answers = [torch.zeros(1, dtype=torch.int32, device=where) for _ in range(size)]
    dist.all_gather(answers, torch.tensor([int(is_intact)], dtype=torch.int32, device=where))
    return [index for index, answer in enumerate(answers) if answer.item() != 1]
