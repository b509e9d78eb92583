"""The `lightning-rtx` command."""

import typer

from lightning_rtx._cli import bench, doctor, plan

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (plan.plan, doctor.doctor, bench.bench):
    app.command()(command)


@app.callback()
def main() -> None:
    """Tools for data-parallel training on a slow link."""
