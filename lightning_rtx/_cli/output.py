"""How the commands report bad input."""

import contextlib
from collections.abc import Iterator

import typer

from lightning_rtx._errors import RTXError


@contextlib.contextmanager
def errors_as_one_line() -> Iterator[None]:
    try:
        yield
    except RTXError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
