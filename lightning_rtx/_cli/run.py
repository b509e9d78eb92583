"""`lightning-rtx run` runs any command with this package in the place of DDP."""

import os
import shutil
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from lightning_rtx._compat import memfd
from lightning_rtx._config import RTXConfig, resolve_config
from lightning_rtx._config.report import REPORT_VARIABLE, ReportConfig
from lightning_rtx._config.root import PATH_VARIABLE
from lightning_rtx._errors import ConfigError
from lightning_rtx._run import INDEX_VARIABLE, LOADING_VARIABLE
from lightning_rtx._run.launch import launch

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as in a shell


def run(
    command: Annotated[list[str], Argument(help="Such as: python train.py --epochs 3")],
    config: Annotated[Path | None, Option(help="A config file for all its processes.")] = None,
    report: Annotated[Path | None, Option(help="A .json or .html file for the report.")] = None,
) -> None:
    """Run a command, unedited, with lightning-rtx wherever its Python processes would use DDP."""
    if path := config or os.environ.get(PATH_VARIABLE):
        _choose_loading(resolve_config(path))  # a fault shows now, and not in every rank
        os.environ[PATH_VARIABLE] = os.path.abspath(path)
    if report is not None:
        _ask_for_report(report)
    name = command[0]
    if (program := shutil.which(name)) is None:
        hint = f" Did you mean: lightning-rtx run python {name}?" if name.endswith(".py") else ""
        typer.echo(f"Error: {name} is not a command that can be run.{hint}", err=True)
        raise typer.Exit(_NOT_EXECUTABLE if os.path.exists(name) else _NOT_FOUND)
    try:
        launch(program, command, report and Path(os.environ[REPORT_VARIABLE]))
    except OSError as error:
        typer.echo(f"Error: {name} cannot be run: {error.strerror}.", err=True)
        raise typer.Exit(_NOT_EXECUTABLE) from None


def _ask_for_report(path: Path) -> None:
    """Refuse now a file that could not be written after the run."""
    ReportConfig(path=str(path))  # which refuses a file of another kind
    path = path.expanduser().absolute()
    folder = next(each for each in path.parents if each.exists())
    if path.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ConfigError(f"--report {path} is not allowed: no such file can be written.")
    os.environ[REPORT_VARIABLE] = str(path)


def _choose_loading(config: RTXConfig) -> None:
    """Stage 3 builds other weights on the host, but quantised ones are made on the card."""
    if config.offload.frozen:
        os.environ[LOADING_VARIABLE] = "all"
    elif config.sharding.enable and config.sharding.stage == 3 and not config.tuning.enable:
        os.environ[LOADING_VARIABLE] = "quantised"
    else:
        return
    _open_index()


def _open_index() -> None:
    """The command inherits this descriptor, and so keeps it open for its ranks."""
    if memfd.IS_AVAILABLE:
        descriptor, name = memfd.create("rtx-index", is_inherited=True)
        os.environ[INDEX_VARIABLE] = f"/proc/{os.getpid()}/fd/{descriptor} {name}"
