"""The `lightning-rtx` command."""

import contextlib
from collections.abc import Iterator

import typer

from lightning_rtx._cli import bench, doctor, plan
from lightning_rtx._errors import RTXError


@contextlib.contextmanager
def _errors_as_one_line() -> Iterator[None]:
    try:
        yield
    except RTXError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


app = typer.Typer(
    help="Tools for data-parallel training on a slow link.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (plan.plan, doctor.doctor, bench.bench):
    app.command()(_errors_as_one_line()(command))
