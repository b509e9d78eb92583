"""`lightning-rtx bench` times the all-reduce with each codec."""

import json

import typer
from rich.console import Console
from rich.table import Table

from lightning_rtx._cli import measure


def report_on(
    setup: measure.Setup, size_mb: float, repeats: int, timeout: float, *, as_json: bool
) -> None:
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
