"""Write and read single files of a checkpoint."""

import pickle
from pathlib import Path
from typing import Any

import torch

from lightning_rtx._checkpoint.saving import naming_a_full_disk
from lightning_rtx._config.storage import replacing
from lightning_rtx._errors import RTXError


def write_checkpoint(content: Any, path: Path) -> None:
    """Write as `torch.save` does, but so that a kill or a full disk leaves the file before."""
    with naming_a_full_disk(path, path.parent), replacing(path) as file:
        torch.save(content, file)


def read_state(path: Path) -> dict[str, Any]:
    """Return what the file holds, or nothing if there is no such file."""
    try:
        return torch.load(path, "cpu", weights_only=True) if path.exists() else {}
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise RTXError(f"{path} is damaged: {error}") from None
