"""Tell the user a thing once: in a run, or between all processes under one `lightning-rtx run`.

Those processes share a folder, in which each notice that has been given is an empty file.
"""

import functools
import os
import re
import sys
import warnings
from pathlib import Path

FOLDER_VARIABLE = "LIGHTNING_RTX_RUN"
ONE_DEVICE = "it runs on one device"
_TRAINED = "trained"
_UNUSED = (
    "lightning-rtx: the command has ended, and no process on this machine trained through "
    "lightning-rtx. It acts where a Python in which it is installed uses DistributedDataParallel, "
    "and leaves FSDP, DeepSpeed and runs on one device alone."
)


class Warnings(set[str]):
    """The warnings that a run has given. Python's own filter forgets them at each change of it."""

    def warn_once(self, message: str, *values: object) -> None:
        """`values` fill the message's placeholders, and do not make it a new one."""
        if message not in self:
            self.add(message)
            warnings.warn(message.format(*values), stacklevel=1)


def is_under_run() -> bool:
    return bool(os.environ.get(FOLDER_VARIABLE))


def say(line: str) -> None:
    """The standard output is the script's alone."""
    print(line, file=sys.stderr, flush=True)


@functools.cache
def note_training() -> None:
    if is_under_run():
        _is_first(_TRAINED)


@functools.cache
def say_left_alone(reason: str) -> None:
    """`reason` is a clause about the program, such as "it runs on one device"."""
    if reason == ONE_DEVICE and Path(os.environ[FOLDER_VARIABLE], _TRAINED).exists():
        return  # it is testing what it has trained
    if _is_first(re.sub(r"\W", "-", reason)[:100]):
        print(f"lightning-rtx: the program is left alone, since {reason}.", file=sys.stderr)


def say_if_unused(folder: Path) -> None:
    """Call this as the command ends."""
    if folder.exists() and not any(folder.iterdir()):
        (folder / "unused").touch()
        print(_UNUSED, file=sys.stderr, flush=True)


def _is_first(name: str) -> bool:
    try:
        Path(os.environ[FOLDER_VARIABLE], name).touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError:  # the launcher has started this rank on another machine
        return os.environ.get("LOCAL_RANK", "0") == "0"
    return True
