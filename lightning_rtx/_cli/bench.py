"""`lightning-rtx bench` times the all-reduce with each codec."""

import json
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from typer import Option

from lightning_rtx._cli import measure
from lightning_rtx._cli.measure import BackendOption, DeviceOption, JsonOption, RanksOption


def bench(
    size_mb: Annotated[float, Option(min=0.01, max=4096, help="MiB of fp32 to average.")] = 25,
    repeats: Annotated[int, Option(min=1, help="Timed calls of each.")] = 5,
    local_ranks: RanksOption = None,
    device: DeviceOption = None,
    backend: BackendOption = None,
    timeout: Annotated[float, Option(min=1, max=1e6, help="Seconds for all of it.")] = 600,
    as_json: JsonOption = False,
) -> None:
    """Time an all-reduce with each codec beside the backend's. Use torchrun across machines."""
    setup = measure.Setup.choose(device, backend, local_ranks)
    outcome = measure.run(measure.all_reduces, setup, timeout, size_mb, repeats)
    if outcome.fault:
        advice = "`lightning-rtx doctor` may say why."
        typer.echo(f"Error: While {outcome.stage}: {outcome.fault}. {advice}", err=True)
    elif measure.is_main_process() and as_json:
        about = {"world_size": setup.ranks, "device": setup.device, "backend": setup.backend}
        typer.echo(json.dumps(about | {"size_mb": size_mb, "results": outcome.result}, indent=2))
    elif measure.is_main_process():
        typer.echo(f"All-reduce of {size_mb:g} MiB on {setup.ranks} ranks, on {setup.device}")
        Console().print(speed_table(outcome.result, setup.backend))
    measure.leave(int(bool(outcome.fault)), outcome)


def speed_table(results: dict[str, dict[str, float]], backend: str) -> Table:
    table = Table("", "ms", "GB/s", f"times {backend}", "error")
    peers = {measure.BACKEND: backend, measure.BF16_HOOK: "torch's bf16 hook"}
    for name, found in results.items():
        table.add_row(
            peers.get(name, f"ring, {name}"),
            f"{found['seconds'] * 1e3:.1f}",
            f"{found['gigabytes_per_second']:.2f}",
            f"{found['speedup']:.2f}",
            f"{found['relative_error']:.2%}",
        )
    return table
