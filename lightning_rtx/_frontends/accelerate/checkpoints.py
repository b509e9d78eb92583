"""Save a run into Accelerate's checkpoint folder, and resume it from there."""

import contextlib
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import SCALER_NAME
from torch import nn

from lightning_rtx._data.position import Cursor
from lightning_rtx._durable import replacing
from lightning_rtx._errors import RTXError
from lightning_rtx._frontends.accelerate.loader import ElasticShard
from lightning_rtx._frontends.accelerate.optimizer import SchedulerStart
from lightning_rtx._frontends.ddp import LossScaler
from lightning_rtx._frontends.loop import Loop
from lightning_rtx._session import Session

_FILE = "lightning_rtx.pt"


class Checkpoints(Accelerator):  # type: ignore[misc]
    """The methods of `RTXAccelerator` that save and load."""

    scaler: LossScaler
    _loop: Loop
    _scheduler_starts: list[SchedulerStart]
    _has_loaded: bool

    @property
    def _session(self) -> Session:
        return self._loop.session

    @property
    def _cursor(self) -> Cursor | None:
        return self._session.data.cursor if self._session.data else None

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Whole weights, and the masters under o2. With sharding, all ranks call it together."""
        return self._session.model_state_dict(self.unwrap_model(model) if unwrap else model)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """The elastic loader is at its place after `load_state`, and does not skip again."""
        data = self._session.data
        if data is None or not isinstance(dataloader, ElasticShard):
            return super().skip_first_batches(dataloader, num_batches)
        if not self._has_loaded:
            data.seek((data.position[0], num_batches // data.plan.accumulation_steps))
        return dataloader

    @contextlib.contextmanager
    def _without_scaler(self) -> Iterator[None]:
        """Accelerate would have every rank write the scaler's file, and fail without one."""
        scaler, self.scaler = self.scaler, None  # type: ignore[assignment]
        try:
            yield
        finally:
            self.scaler = scaler

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """As in stock, the main process may call it alone. With sharding, all ranks must."""
        session, on_each = self._session, self.project_configuration.save_on_each_node
        writes = self.is_local_main_process if on_each else self.is_main_process
        session.models.check_all_ranks_save()  # before the folder is touched

        def add_ours(_models: object, _weights: object, folder: str) -> None:
            save(session, folder, writes=writes, accelerator_step=self.step)

        with (
            session.models.barrier.following_rank_zero(),  # so that any rank may load at once
            self._without_scaler(),
            self.register_save_state_pre_hook(add_ours),
        ):
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        session, saved = self._session, {}

        def read_ours(models: list[Any], folder: str) -> None:
            saved.update(load(session, folder))
            if session.models.store.shards > 1:
                models[:] = map(_ShardedModel, models)

        if session.models.layout.stage:  # the whole state may not fit on a card
            kwargs.setdefault("map_location", "cpu")
        with self._without_scaler(), self.register_load_state_pre_hook(read_ours):
            super().load_state(*args, **kwargs)
        if saved:
            # Accelerate keeps its own count in a file for each rank, which a new rank lacks.
            self.step: int = saved.get("accelerator_step", 0)
            self._has_loaded = bool(saved["elasticity"])
            for scheduler in self._scheduler_starts:
                scheduler.rescale(saved["world_size"], self.num_processes)


def save(session: Session, folder: str, *, writes: bool, **extra: Any) -> None:
    """Add our file to a checkpoint's folder, and the scale in the file that stock classes read."""
    files = {_FILE: session.state_dict() | extra}
    if session.state.scale.is_active:
        files[SCALER_NAME] = session.state.numbers()
    for name, content in files.items() if writes else ():
        with replacing(Path(folder, name)) as file:
            torch.save(content, file)


def load(session: Session, folder: str) -> dict[str, Any]:
    """Load our file, and return its content. Of a stock checkpoint, only the scale is taken."""
    saved = _read(Path(folder, _FILE))
    scaler = None if saved else _read(Path(folder, SCALER_NAME))
    session.load_state_dict(saved or {"elasticity": None} | ({"scaler": scaler} if scaler else {}))
    return saved


def _read(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, "cpu", weights_only=True) if path.exists() else {}
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise RTXError(f"{path} is damaged: {error}") from None


class _ShardedModel:
    """Stands for a sharded model while Accelerate loads it, and looks for ties by address."""

    def __init__(self, model: nn.Module) -> None:
        self.load_state_dict, self._model = model.load_state_dict, model

    def state_dict(self) -> dict[str, torch.Tensor]:
        held = self._model.state_dict(keep_vars=True)
        marks = {id(value): torch.empty(1) for value in held.values()}
        return {name: marks[id(value)] for name, value in held.items()}
