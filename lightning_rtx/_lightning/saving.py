"""Write a checkpoint so that a kill cannot harm the one before it."""

from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_rtx._durable import replacing


def save(io: Any, checkpoint: dict[str, Any], path: Any, options: Any) -> None:
    """The user's own plugin `io`, and a remote store, are left to write as they do.

    Lightning writes in the temporary folder and then moves the file, which across file systems is a
    copy over the old checkpoint.
    """
    if type(io).__name__ == "TorchCheckpointIO" and options is None:
        system, local = url_to_fs(str(path))
        if isinstance(system, LocalFileSystem):
            with replacing(Path(local), sole_writer=True) as file:
                torch.save(checkpoint, file)
            return
    io.save_checkpoint(checkpoint, path, storage_options=options)
