"""Save a run into Accelerate's checkpoint folder, and resume it from there."""

import contextlib
import importlib.util
import os
import pickle
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import RNG_STATE_NAME, SCALER_NAME
from torch import nn

from lightning_rtx._checkpoint import manifest
from lightning_rtx._compat import Overrides
from lightning_rtx._compat import accelerate as private
from lightning_rtx._data.position import Cursor
from lightning_rtx._errors import RTXError, UnfinishedSaveError
from lightning_rtx._frontends.accelerate.loader import ElasticShard
from lightning_rtx._frontends.accelerate.optimizer import SchedulerStart
from lightning_rtx._frontends.ddp import LossScaler
from lightning_rtx._frontends.loop import Loop
from lightning_rtx._params import gather_for_save
from lightning_rtx._session import Session

_SERIALIZATION = "torch.utils.serialization"
"""It came with torch 2.7."""


class Checkpoints(Accelerator):  # type: ignore[misc]
    """The methods of `RTXAccelerator` that save and load."""

    scaler: LossScaler
    _loop: Loop
    _scheduler_starts: list[SchedulerStart]
    """Only with elasticity."""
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
        return self._session.checkpoint.model_state(self.unwrap_model(model) if unwrap else model)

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
        with session.checkpoint.gathering(writes=False):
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

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in stock, the main process may call it alone. With sharding, all ranks must."""
        session, numbered, writes = self._session, self._numbered, self._writes
        if numbered:
            output_dir = os.path.join(numbered, f"checkpoint_{self.save_iteration}")
        folder, last = Path(output_dir), self._make_room(Path(output_dir)) if numbered else None
        session.models.check_all_ranks_save()  # before the folder is touched
        session.models.synchronize()
        with contextlib.ExitStack() as stack:
            if numbered and last != folder:
                self.wait_for_everyone()
            saving = session.checkpoint.saving(
                folder,
                [f"{RNG_STATE_NAME}_{self.process_index}.pkl"],
                writes=writes,
                in_place="hooks" if private.save_hooks(self) else "nothing",
                replaces_all=last == folder,
            )
            save = stack.enter_context(saving)
            if last == folder:
                self.wait_for_everyone()
            self._write_state(output_dir, save.draft if save else folder, *args, **kwargs)
            if save and last and last != folder:
                save.commit()
                save.remove(last)
        return folder

    def _make_room(self, folder: Path) -> Path | None:
        """Delete the numbered checkpoints that Accelerate would, before it saves.

        If that would leave none, the main process keeps the last until the commit, and returns it.
        """
        found, limit = _by_number(folder.parent), self.project_configuration.total_limit
        surplus = [] if limit is None else found[: max(len(found) + 1 - limit, 0)]
        last = surplus[-1] if surplus and surplus == found else None
        if folder.exists() and folder not in surplus:
            raise ValueError(
                f"Checkpoint directory {folder} ({self.save_iteration}) already exists. Set "
                "project_configuration.iteration to the number of the next checkpoint."
            )
        if not self.is_main_process:
            return None
        for old in surplus:
            if old != last:
                shutil.rmtree(old)
        return last

    def _write_state(self, output_dir: Any, target: Path, *args: Any, **kwargs: Any) -> None:
        """Let Accelerate write its own files into `target`. The user's hooks get `output_dir`."""
        session, writes, hooks = self._session, self._writes, private.save_hooks(self)

        def run_hooks(models: list[Any], weights: list[Any], _: str) -> None:
            overrides.close()
            for hook in list(hooks.values()):
                hook(models, weights, output_dir)
            target.mkdir(parents=True, exist_ok=True)  # a hook may have emptied the folder
            save(session, target, writes=writes, accelerator_step=self.step)
            # Accelerate would have every rank write the scaler's file, and that of a loader.
            overrides.set(self, "scaler", None)
            for loader in () if writes else private.dataloaders(self):
                if getattr(loader, "use_stateful_dataloader", False):
                    overrides.set(loader, "use_stateful_dataloader", False)

        with (
            contextlib.closing(Overrides()) as overrides,
            session.checkpoint.gathering(writes=writes),
        ):
            overrides.set(self.project_configuration, "automatic_checkpoint_naming", False)
            overrides.set(self, private.save_hooks.name, {0: run_hooks})
            super().save_state(str(target), *args, **kwargs)

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """A rank whose disk lacks the checkpoint gets it from rank 0, if all ranks call this."""
        numbered = self._numbered if input_dir is None else None

        def latest() -> Path | None:
            return next(reversed(_by_number(numbered)), None) if numbered else None

        path = latest() if input_dir is None else Path(input_dir).expanduser()
        with self._session.checkpoint.loading(
            path, latest=latest if numbered else None, is_latest=bool(numbered), is_joint=False
        ) as found:
            if path and not found:
                raise UnfinishedSaveError(
                    f"The only save in {numbered} was cut short. Start the script again, so that "
                    "it finds no checkpoint."
                )
            is_given = found is None or (found == path and not numbered)
            self._load_folder(input_dir if is_given else str(found), *args, **kwargs)

    def _load_folder(self, folder: Any, *args: Any, **kwargs: Any) -> None:
        session, saved = self._session, {}

        def read_ours(models: list[Any], folder: str) -> None:
            saved.update(load(session, folder))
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
                scheduler.rescale(saved["world_size"], self.num_processes)
        if session.data and session.data.has_stream_place and self._stream_loader is not None:
            self._stream_loader.iteration = session.data.position[0]


def mapping_files(session: Session) -> contextlib.AbstractContextManager[Any]:
    """Let `torch.load` map its files, where each rank of a machine would read all of the state."""
    if not (session.models.maps_checkpoints and importlib.util.find_spec(_SERIALIZATION)):
        return contextlib.nullcontext()
    return importlib.import_module(f"{_SERIALIZATION}.config").patch("load.mmap", True)


def _by_number(folder: Path) -> list[Path]:
    """In Accelerate's order, which is by the first number in a name."""
    numbers = {each: re.search(r"\d+", each.name) for each in folder.glob("[!.]*")}
    found = {each: int(number[0]) for each, number in numbers.items() if number}
    return sorted(found, key=found.__getitem__)


def save(session: Session, folder: str | Path, *, writes: bool, **extra: Any) -> None:
    """Add our file to a checkpoint's folder, and the scale in the file that stock classes read."""
    files = {manifest.STATE: session.checkpoint.run_state() | extra}
    if session.state.scale.is_active:
        files[SCALER_NAME] = session.state.numbers()
    for name, content in files.items() if writes else ():
        torch.save(content, Path(folder, name))


def load(session: Session, folder: str) -> dict[str, Any]:
    """Load our file, and return its content. Of a stock checkpoint, only the scale is taken."""
    saved = {} if manifest.is_saved_over(Path(folder)) else _read(Path(folder, manifest.STATE))
    needs_scale = session.state.scale.is_active and not saved
    scaler = _read(Path(folder, SCALER_NAME)) if needs_scale else None
    session.checkpoint.load_run_state(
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
