"""Become the user's command, in an environment that loads our patches into its Python processes."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from lightning_rtx._run import PID_VARIABLE, notices

_STARTUP = str(Path(__file__).with_name("startup"))


def launch(program: str, command: Sequence[str], report: Path | None = None) -> NoReturn:
    """Replace this process, so that signals, streams and the exit status are the command's own."""
    folder = Path(tempfile.mkdtemp(prefix="lightning-rtx-run-"))
    finish = functools.partial(_finish, folder, report, _version_of(report))
    os.environ.update(
        {notices.FOLDER_VARIABLE: str(folder), PID_VARIABLE: str(os.getpid())},
        PYTHONPATH=os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])),
        LIGHTNING_RTX_STARTUP=_STARTUP,
    )
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, lambda *_: None)  # the console sends it to the command too
        status = subprocess.call([program, *command[1:]])
        finish()
        sys.exit(status)
    _finish_later(finish)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(program, list(command))


def _finish_later(finish: Callable[[], None]) -> None:
    """Leave a process that waits for the end of a pipe, which the command holds until it exits.

    It is no child of the command and is outside its process group, so the command cannot tell.
    """
    ended, held = os.pipe()
    os.set_inheritable(held, True)
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            os.dup2(ended, 0)
            os.close(1)
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            os.read(0, 1)
            finish()
    finally:
        os._exit(0)


def _version_of(path: Path | None) -> int | None:
    return path.stat().st_mtime_ns if path and path.exists() else None


def _finish(folder: Path, report: Path | None, version_before: int | None) -> None:
    try:
        notices.say_if_unused(folder)
        if report and _version_of(report) == version_before:
            text = f"lightning-rtx: no process on this machine has written a report to {report}."
            print(text, file=sys.stderr, flush=True)
    finally:
        shutil.rmtree(folder)
