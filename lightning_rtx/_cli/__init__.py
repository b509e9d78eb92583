"""The `lightning-rtx` command."""

import contextlib
from collections.abc import Iterator

import typer

from lightning_rtx._cli import link_commands, plan, run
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
# Every word after the first of the command is that command's own.
app.command(context_settings={"allow_interspersed_args": False})(_errors_as_one_line()(run.run))
for command in (plan.plan, link_commands.doctor, link_commands.bench):
    app.command()(_errors_as_one_line()(command))
