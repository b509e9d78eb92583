"""What is stored: the number of its format, and how a file is replaced without harm."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from lightning_rtx._errors import RTXError

FORMAT = 1
"""Every stored state carries this number. A later version must read every earlier one."""


def check_format(what: str, found: int, error: type[RTXError] = RTXError) -> None:
    if found > FORMAT:
        raise error(
            f"{what} has format {found}, and this version reads up to {FORMAT}. Upgrade "
            "lightning-rtx."
        )


@contextlib.contextmanager
def replacing(path: Path, *, sole_writer: bool = False) -> Iterator[BinaryIO]:
    """Write a file so that a kill or a power cut leaves the old one or the new one, whole.

    The draft lies beside the target, since a move between file systems is a copy.
    A `sole_writer` of the file also removes the drafts of it that a kill has left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    for stale in path.parent.glob(".*.rtx-draft") if sole_writer else ():
        if stale.name.rsplit(".", 2)[0] == f".{path.name}":
            stale.unlink(missing_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.rtx-draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
