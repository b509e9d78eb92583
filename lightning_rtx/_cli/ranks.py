"""Run a measurement on local ranks, or on torchrun's, within a time limit."""

import os
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NoReturn

import torch
import torch.distributed as dist
from typer import Option

from lightning_rtx._comm.communicator import duration
from lightning_rtx._errors import ConfigError
from lightning_rtx.testing._spawn import RankError, RankPool, RankTimeoutError, pack

RanksOption = Annotated[
    int | None, Option("--ranks", min=2, help="Local ranks. Default: one a card, or 2.")
]
DeviceOption = Annotated[str | None, Option(help="cuda or cpu. Default: cuda if there is a card.")]
BackendOption = Annotated[str | None, Option(help="nccl or gloo. Default: nccl on cuda.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]

Say = Callable[[str], None]


@dataclass(frozen=True)
class Setup:
    device: str
    backend: str
    ranks: int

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
            return cls(device, backend, ranks or max(2, cards * (device == "cuda")))
        launched = int(os.environ["WORLD_SIZE"])
        if launched < 2 or ranks not in (None, launched):
            raise ConfigError(
                f"torchrun has started {launched} rank(s). Start at least 2, and leave --ranks out."
            )
        return cls(device, backend, launched)


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    stage: str = ""
    """The last that was begun."""
    fault: str | None = None
    has_hung: bool = False


def is_speaker() -> bool:
    return not dist.is_torchelastic_launched() or os.environ["RANK"] == "0"


def run(job: Callable[..., Any], setup: Setup, limit: float, *args: Any) -> Outcome:
    """Call `job(device, say, *args)` on every rank. `say` shows the stage that begins."""
    with tempfile.TemporaryDirectory(prefix="rtx-stage-") as folder:
        stage = Path(folder, "stage")
        _Progress(stage, is_speaker())(f"starting {setup.ranks} ranks")
        launch = _under_torchrun if dist.is_torchelastic_launched() else _locally
        try:
            return Outcome(launch(setup, limit, (job, setup, stage, *args)))
        except TimeoutError:
            return Outcome(None, stage.read_text(), f"no end within {limit:g} s", has_hung=True)
        except RankError as error:
            return Outcome(None, stage.read_text(), _last_lines(str(error)))


def leave(status: int, outcome: Outcome) -> NoReturn:
    """A thread that hangs in the transport would also hang the interpreter's exit."""
    if outcome.fault and dist.is_torchelastic_launched():
        sys.stdout.flush()
        os._exit(status)
    raise SystemExit(status)


@dataclass(frozen=True)
class _Progress:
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
    results: list[Any] = []

    def work() -> None:
        try:
            if setup.device == "cuda":
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            # Longer than our own limit, since NCCL's watchdog would end the process without a word.
            dist.init_process_group(setup.backend, timeout=duration(2 * limit))
            result = _serve(dist.get_rank(), *args)
            dist.barrier()
            dist.destroy_process_group()
        except Exception as error:  # a finding, which the caller reports
            result = RankError(f"{type(error).__name__}: {error}")
        results.append(result)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(limit)
    if not results:
        raise RankTimeoutError
    if isinstance(results[0], RankError):
        raise results[0]
    return results[0]


def _last_lines(tracebacks: str) -> str:
    """Of the first rank that failed, the error without its traceback."""
    first = tracebacks.split("\n\nRank ")[0].strip()
    return first.splitlines()[-1 if "Traceback" in first else 0]
