"""Tell the user a thing once, between all processes under one `lightning-rtx run`.

Those processes share a folder, in which each notice that has been given is an empty file.
"""

import functools
import os
import re
import sys
from pathlib import Path

FOLDER_VARIABLE = "LIGHTNING_RTX_RUN"
ONE_DEVICE = "it runs on one device"
_TRAINED, _TAKEN = "trained", "taken"
_NO_STEP = (
    "lightning-rtx: the command has ended before its first training step, so no process on this "
    "machine trained through lightning-rtx."
)
_UNUSED = (
    "lightning-rtx: the command has ended, and no process on this machine trained through "
    "lightning-rtx. If it has failed, it may not have come that far. Otherwise: the package acts "
    "where a Python in which it is installed uses DistributedDataParallel, and leaves FSDP, "
    "DeepSpeed and, without a config, runs on one device alone."
)


def is_under_run() -> bool:
    return bool(os.environ.get(FOLDER_VARIABLE))


@functools.cache
def note_training() -> None:
    if is_under_run():
        _is_first(_TRAINED)


def note_taken() -> None:
    """Call this where the package takes DDP's place."""
    _is_first(_TAKEN)


@functools.cache
def say_left_alone(reason: str) -> None:
    """`reason` is a clause about the program, such as "it runs on one device"."""
    if reason == ONE_DEVICE and Path(os.environ[FOLDER_VARIABLE], _TRAINED).exists():
        return  # it is testing what it has trained
    if _is_first(re.sub(r"\W", "-", reason)[:100]):
        print(f"lightning-rtx: the program is left alone, since {reason}.", file=sys.stderr)


def say_if_unused(folder: Path) -> None:
    """Call this as the command ends."""
    if folder.exists() and (names := {each.name for each in folder.iterdir()}) <= {_TAKEN}:
        (folder / "unused").touch()
        print(_NO_STEP if names else _UNUSED, file=sys.stderr, flush=True)


def _is_first(name: str) -> bool:
    try:
        Path(os.environ[FOLDER_VARIABLE], name).touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError:  # the launcher has started this rank on another machine
        return os.environ.get("LOCAL_RANK", "0") == "0"
    return True
