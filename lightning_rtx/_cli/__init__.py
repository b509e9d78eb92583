"""The `lightning-rtx` command."""

import typer

from lightning_rtx._cli.bench import bench
from lightning_rtx._cli.doctor import doctor
from lightning_rtx._cli.plan import plan

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (plan, doctor, bench):
    app.command()(command)


@app.callback()
def main() -> None:
    """Tools for data-parallel training on a slow link."""
