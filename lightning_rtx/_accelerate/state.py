"""Our part of a checkpoint folder."""

import json
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import SCALER_NAME

from lightning_rtx._durable import replacing
from lightning_rtx._errors import RTXError
from lightning_rtx._loop.driver import Driver

_FILE = "lightning_rtx.json"


def save(folder: str, driver: Driver, **extra: Any) -> None:
    with replacing(Path(folder, _FILE)) as file:
        file.write(json.dumps(driver.state() | extra, indent=2).encode())
    if driver.scaler.is_enabled():  # for the stock classes
        with replacing(Path(folder, SCALER_NAME)) as file:
            torch.save(driver.scaler.state_dict(), file)


def load(folder: str, driver: Driver) -> dict[str, Any] | None:
    """None for a stock checkpoint, of which the scale is taken."""
    path, stock = Path(folder, _FILE), Path(folder, SCALER_NAME)
    try:
        state = json.loads(path.read_bytes()) if path.exists() else None
    except ValueError as error:
        raise RTXError(f"{path} is damaged: {error}") from None
    driver.load(state)
    if state is None and stock.exists():
        driver.scaler.load_state_dict(torch.load(stock, weights_only=True))
    return state
