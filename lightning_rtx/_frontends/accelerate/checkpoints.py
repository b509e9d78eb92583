"""Save a run into Accelerate's checkpoint folder, and resume it from there."""

import contextlib
import importlib.util
import os
import pickle
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import SCALER_NAME
from torch import nn

from lightning_rtx import _folders
from lightning_rtx._comm import SingleRank
from lightning_rtx._compat import Overrides
from lightning_rtx._compat import accelerate as private
from lightning_rtx._data.position import Cursor
from lightning_rtx._errors import RTXError
from lightning_rtx._frontends.accelerate.loader import ElasticShard
from lightning_rtx._frontends.accelerate.optimizer import SchedulerStart
from lightning_rtx._frontends.ddp import LossScaler
from lightning_rtx._frontends.loop import Loop
from lightning_rtx._params import gather_for_save
from lightning_rtx._session import Session
from lightning_rtx._session.receiving import checkpoint_of_rank_zero
from lightning_rtx._session.saving import saving_folder

_SERIALIZATION = "torch.utils.serialization"
"""It came with torch 2.7."""


class Checkpoints(Accelerator):  # type: ignore[misc]
    """The methods of `RTXAccelerator` that save and load."""

    scaler: LossScaler
    _loop: Loop
    _scheduler_starts: list[SchedulerStart]
    _has_loaded: bool
    _stream_loader: Any
    """The prepared training loader, if a `Stream` keeps its place."""

    @property
    def _session(self) -> Session:
        return self._loop.session

    @property
    def _cursor(self) -> Cursor | None:
        return self._session.data.cursor if self._session.data else None

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Whole weights, and the masters under o2. With sharding, all ranks call it together."""
        return self._session.checkpoint.model_state_dict(
            self.unwrap_model(model) if unwrap else model
        )

    @property
    def _writes(self) -> bool:
        is_local = self.project_configuration.save_on_each_node
        return self.is_local_main_process if is_local else self.is_main_process

    def save(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        """Sharded tensors are gathered, so all ranks call this if there are any."""
        self._session.models.synchronize()
        if self._session.models.store.shards > 1:
            obj = gather_for_save(obj, is_wanted=self._writes)
        super().save(obj, *args, **kwargs)

    def save_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        session = self._session
        if self._writes or not session.models.layout.stage:
            super().save_model(model, *args, **kwargs)
            return
        with session.checkpoint.saving(writes=False):
            self.get_state_dict(model)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """The elastic loader is at its place after `load_state`, and does not skip again."""
        data = self._session.data
        if data and dataloader is self._stream_loader and data.has_stream_place:
            return dataloader
        if data is None or not isinstance(dataloader, ElasticShard):
            return super().skip_first_batches(dataloader, num_batches)
        if not self._has_loaded:
            data.seek((data.position[0], num_batches // data.plan.accumulation_steps))
        return dataloader

    @property
    def _numbered(self) -> Path | None:
        """The folder in which Accelerate numbers the checkpoints, if it does."""
        is_on = self.project_configuration.automatic_checkpoint_naming
        return Path(self.project_dir, "checkpoints") if is_on else None

    @contextlib.contextmanager
    def _in_given_folder(self) -> Iterator[Overrides]:
        """Accelerate would choose a folder itself, and have every rank write the scaler's file."""
        with contextlib.closing(Overrides()) as overrides:
            overrides.set(self.project_configuration, "automatic_checkpoint_naming", False)
            overrides.set(self, "scaler", None)
            yield overrides

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in stock, the main process may call it alone. With sharding, all ranks must."""
        session, settings, numbered = self._session, self.project_configuration, self._numbered
        writes = self._writes
        folder = numbered / f"checkpoint_{self.save_iteration}" if numbered else Path(output_dir)
        if numbered and folder.exists():
            raise ValueError(
                f"The checkpoint folder {folder} already exists. Set "
                "project_configuration.iteration to the number of the next checkpoint."
            )
        session.models.check_all_ranks_save()  # before the folder is touched
        session.models.synchronize()

        def add_ours(_models: object, _weights: object, draft: str) -> None:
            save(session, draft, writes=writes, accelerator_step=self.step)

        # Accelerate takes all that lies among the numbered folders for a checkpoint.
        outside = numbered.resolve().parent if numbered else None
        with (
            saving_folder(session.models, folder, writes=writes, outside=outside) as draft,
            session.checkpoint.saving(writes=writes),
            self._in_given_folder() as overrides,
            self.register_save_state_pre_hook(add_ours),
        ):
            for loader in () if writes else private.dataloaders(self):
                if getattr(loader, "use_stateful_dataloader", False):  # all would write one file
                    overrides.set(loader, "use_stateful_dataloader", False)
            super().save_state(str(draft), *args, **kwargs)
        if numbered and settings.total_limit is not None and writes:
            for old in _by_number(numbered)[: -max(settings.total_limit, 1)]:
                if old != folder:
                    shutil.rmtree(old, ignore_errors=True)
        return folder

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """A rank whose disk lacks the checkpoint gets it from rank 0, if all ranks call this."""
        session, numbered = self._session, self._numbered if input_dir is None else None
        found = _by_number(numbered) if numbered else []
        path = found[-1] if found else input_dir and Path(input_dir).expanduser()
        barrier, comm = session.models.barrier, session.world.comm()
        if len(barrier.meet("load", barrier.patience).present) < comm.size:
            comm = SingleRank()
        with checkpoint_of_rank_zero(comm, path, is_latest=bool(numbered)) as folder:
            self._load_folder(str(folder) if folder else None, *args, **kwargs)

    def _load_folder(self, folder: str | None, *args: Any, **kwargs: Any) -> None:
        session, saved = self._session, {}
        is_ours = folder is not None and _folders.check(Path(folder))

        def read_ours(models: list[Any], folder: str) -> None:
            saved.update(load(session, folder, is_ours=is_ours))
            # Each rank that took part in the save has left its random state.
            savers = list(filter(_folders.RANDOM_STATES.fullmatch, os.listdir(folder)))
            session.models.barrier.was_joint |= len(savers) > 1
            if session.models.layout.stage == 3:
                models[:] = map(_ShardedModel, models)

        if session.models.store.moves_state:  # the whole state may not fit on a card
            kwargs.setdefault("map_location", "cpu")
        with (
            contextlib.closing(Overrides()) as overrides,
            self.register_load_state_pre_hook(read_ours),
            mapping_files(session),
        ):
            overrides.set(self, "scaler", None)  # whose file need not be there
            super().load_state(folder, *args, **kwargs)
        if saved:
            # Accelerate keeps its own count in a file for each rank, which a new rank lacks.
            self.step: int = saved.get("accelerator_step", 0)
            self._has_loaded = bool(saved["elasticity"])
            for scheduler in self._scheduler_starts:
                scheduler.rescale(saved["world_size"], self.num_processes, warns=bool(session.data))
        if session.data and session.data.has_stream_place and self._stream_loader is not None:
            self._stream_loader.iteration = session.data.position[0]


def mapping_files(session: Session) -> contextlib.AbstractContextManager[Any]:
    """Let `torch.load` map its files, where each rank of a machine would read all of the state."""
    if not (session.models.maps_checkpoints and importlib.util.find_spec(_SERIALIZATION)):
        return contextlib.nullcontext()
    return importlib.import_module(f"{_SERIALIZATION}.config").patch("load.mmap", True)


def _by_number(folder: Path) -> list[Path]:
    found = [each for each in folder.glob("*") if re.fullmatch(r"[^.].*?\d+", each.name)]
    return sorted(found, key=lambda each: int(re.findall(r"\d+", each.name)[0]))


def save(session: Session, folder: str, *, writes: bool, **extra: Any) -> None:
    """Add our file to a checkpoint's folder, and the scale in the file that stock classes read."""
    files = {_folders.STATE: session.checkpoint.state_dict() | extra}
    if session.state.scale.is_active:
        files[SCALER_NAME] = session.state.numbers()
    for name, content in files.items() if writes else ():
        torch.save(content, Path(folder, name))


def load(session: Session, folder: str, *, is_ours: bool) -> dict[str, Any]:
    """Load our file, and return its content. Of a stock checkpoint, only the scale is taken."""
    saved = _read(Path(folder, _folders.STATE)) if is_ours else {}
    scaler = None if saved else _read(Path(folder, SCALER_NAME))
    session.checkpoint.load_state_dict(
        saved or {"elasticity": None} | ({"scaler": scaler} if scaler else {})
    )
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
