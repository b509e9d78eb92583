"""Our part of a checkpoint folder."""

import pickle
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import SCALER_NAME
from torch import nn

from lightning_rtx._durable import replacing
from lightning_rtx._errors import RTXError
from lightning_rtx._loop.driver import Driver

_FILE = "lightning_rtx.pt"


def save(folder: str, driver: Driver, *, writes: bool, **extra: Any) -> None:
    """All ranks call this together."""
    files = {_FILE: driver.state() | extra}
    if driver.scaler.is_enabled():  # for the stock classes
        files[SCALER_NAME] = driver.scaler._numbers()
    for name, content in files.items() if writes else ():
        with replacing(Path(folder, name)) as file:
            torch.save(content, file)


def load(folder: str, driver: Driver) -> dict[str, Any] | None:
    """None for a stock checkpoint, of which the scale is taken."""
    state = _read(Path(folder, _FILE))
    driver.load(state)
    if state is None and (stock := _read(Path(folder, SCALER_NAME))):
        driver.scaler.load_state_dict(stock)
    return state


class ShardedModel:
    """Stands for one while Accelerate loads it, which looks for ties by the tensors' addresses."""

    def __init__(self, model: nn.Module) -> None:
        self.load_state_dict, self._model = model.load_state_dict, model

    def state_dict(self) -> dict[str, torch.Tensor]:
        held = self._model.state_dict(keep_vars=True)
        marks = {id(value): torch.empty(1) for value in held.values()}
        return {name: marks[id(value)] for name, value in held.items()}


def _read(path: Path) -> dict[str, Any] | None:
    try:
        return torch.load(path, "cpu", weights_only=True) if path.exists() else None
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise RTXError(f"{path} is damaged: {error}") from None
