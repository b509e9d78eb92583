"""Save a run into Accelerate's checkpoint folder, and resume it from there."""

import contextlib
import importlib.util
import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import RNG_STATE_NAME
from torch import nn

from lightning_rtx._compat import Overrides
from lightning_rtx._compat import accelerate as private
from lightning_rtx._errors import UnfinishedSaveError
from lightning_rtx._frontends.accelerate.loader import ElasticShard
from lightning_rtx._frontends.accelerate.optimizer import SchedulerStart
from lightning_rtx._frontends.loss_scaler import LossScaler
from lightning_rtx._session import Session

_SERIALIZATION = "torch.utils.serialization"
"""It came with torch 2.7."""


class Checkpoints(Accelerator):  # type: ignore[misc]
    """The methods of `RTXAccelerator` that save and load."""

    scaler: LossScaler
    _session: Session
    _scheduler_starts: list[SchedulerStart]
    """Only with elasticity."""
    _has_loaded: bool
    _own_accumulation: int | None
    _finished_epoch: tuple[int, int] | None = None
    """The loaded position, if it was at an epoch's end and the loader has been moved on."""
    _stream_loader: Any
    """The prepared training loader, if a `Stream` keeps its place."""

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Return whole weights, and the masters under o2."""
        return self._session.checkpointer.model_state(self.unwrap_model(model) if unwrap else model)

    @property
    def _writes(self) -> bool:
        is_local = self.project_configuration.save_on_each_node
        return self.is_local_main_process if is_local else self.is_main_process

    def save(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        checkpointer = self._session.checkpointer
        with checkpointer.saving("unknown", writes=self._writes):
            super().save(checkpointer.gathered(obj), *args, **kwargs)

    def save_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        with self._session.checkpointer.saving("unknown", writes=self._writes):
            if self._writes or not self._session.sharding_stage:
                super().save_model(model, *args, **kwargs)
            else:
                self.get_state_dict(model)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """The elastic loader is at its place after `load_state`, and does not skip again."""
        data = self._session.data
        if data and dataloader is self._stream_loader and data.has_stream_place:
            return dataloader
        if data is None or not isinstance(dataloader, ElasticShard):
            return super().skip_first_batches(dataloader, num_batches)
        if self._finished_epoch and num_batches:  # the script means to go through that epoch's end
            data.seek(self._finished_epoch)
        elif not self._has_loaded:
            data.seek((data.position[0], num_batches // data.plan.accumulation_steps))
        self._finished_epoch = None
        return dataloader

    @property
    def _numbered(self) -> Path | None:
        """The folder in which Accelerate numbers the checkpoints, if it does."""
        is_on = self.project_configuration.automatic_checkpoint_naming
        return Path(self.project_dir, "checkpoints") if is_on else None

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in stock, the main process may call it alone."""
        checkpointer, numbered = self._session.checkpointer, self._numbered
        if numbered:
            output_dir = os.path.join(numbered, f"checkpoint_{self.save_iteration}")
        folder = Path(output_dir)
        with checkpointer.saving("unknown", writes=self._writes):
            last = self._make_room(folder) if numbered else None
            if numbered and last != folder:
                self.wait_for_everyone()
            with checkpointer.writing_folder(
                folder,
                [f"{RNG_STATE_NAME}_{self.process_index}.pkl"],
                "hooks" if private.save_hooks(self) else "nothing",
                replaces_all=last == folder,
            ) as save:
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
            session.checkpointer.write_run_state(target, accelerator_step=self.step)
            # Accelerate would have every rank write the scaler's file, and that of a loader.
            overrides.set(self, "scaler", None)
            for loader in private.dataloaders(self):
                if not writes and getattr(loader, "use_stateful_dataloader", False):
                    overrides.set(loader, "use_stateful_dataloader", False)

        with contextlib.closing(Overrides()) as overrides:
            overrides.set(self.project_configuration, "automatic_checkpoint_naming", False)
            overrides.set(self, private.save_hooks.name, {0: run_hooks})
            super().save_state(str(target), *args, **kwargs)

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """A rank whose disk lacks the checkpoint gets it from rank 0, if all ranks call this."""
        numbered = self._numbered if input_dir is None else None

        def latest() -> Path | None:
            return next(reversed(_by_number(numbered)), None) if numbered else None

        path = latest() if input_dir is None else Path(input_dir).expanduser()
        with self._session.checkpointer.loading(
            path, "unknown", latest=latest if numbered else None, is_latest=bool(numbered)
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
            saved.update(session.checkpointer.read_run_state(Path(folder)))
            if session.sharding_stage == 3:
                models[:] = map(_ShardedModel, models)

        if session.checkpointer.loads_on_host:  # the whole state may not fit on a card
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
                scheduler.move_to_world_size(saved["world_size"], self.num_processes)
        if session.data and session.data.has_stream_place and self._stream_loader is not None:
            self._stream_loader.iteration = session.data.position[0]
        self._finished_epoch = None
        if self._own_accumulation is not None and session.data and session.cursor:
            # A script that counts its epochs by its steps would lose one to an empty pass.
            epoch, step = session.data.position
            if step >= session.cursor.steps_per_epoch:
                self._finished_epoch = epoch, step
                session.data.seek((epoch + 1, 0))


def mapping_files(session: Session) -> contextlib.AbstractContextManager[Any]:
    """Let `torch.load` map its files, where each rank of a machine would read all of the state."""
    if not (session.checkpointer.maps_files and importlib.util.find_spec(_SERIALIZATION)):
        return contextlib.nullcontext()
    return importlib.import_module(f"{_SERIALIZATION}.config").patch("load.mmap", True)


def _by_number(folder: Path) -> list[Path]:
    """List the checkpoints in Accelerate's order, which is by the first number in a name."""
    numbers = {each: re.search(r"\d+", each.name) for each in folder.glob("[!.]*")}
    found = {each: int(number[0]) for each, number in numbers.items() if number}
    return sorted(found, key=found.__getitem__)


class _ShardedModel:
    """Stands for a sharded model while Accelerate loads it, and looks for ties by address."""

    def __init__(self, model: nn.Module) -> None:
        self.load_state_dict, self._model = model.load_state_dict, model

    def state_dict(self) -> dict[str, torch.Tensor]:
        held = self._model.state_dict(keep_vars=True)
        marks = {id(value): torch.empty(1) for value in held.values()}
        return {name: marks[id(value)] for name, value in held.items()}
