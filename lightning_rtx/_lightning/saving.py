"""Write a checkpoint so that a kill cannot harm the one before it."""

from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_rtx._durable import replacing


def save_durably(io: object, checkpoint: dict[str, Any], path: Any, options: Any) -> bool:
    """False if it is left to `io`: the user's own plugin, or a remote store.

    Lightning writes in the temporary folder and then moves the file, which across file systems is a
    copy over the old checkpoint.
    """
    if type(io).__name__ != "TorchCheckpointIO" or options is not None:
        return False
    system, local = url_to_fs(str(path))
    if not isinstance(system, LocalFileSystem):
        return False
    with replacing(Path(local), sole_writer=True) as file:
        torch.save(checkpoint, file)
    return True
