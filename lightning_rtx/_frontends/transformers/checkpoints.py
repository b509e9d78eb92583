"""Save and resume the transformers `Trainer`, and stop it on a signal."""

import contextlib
import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from lightning_rtx import _folders
from lightning_rtx._comm import check_link
from lightning_rtx._compat import Overrides, is_called_by
from lightning_rtx._compat import transformers as private
from lightning_rtx._durable import replacing
from lightning_rtx._frontends.accelerate import checkpoints
from lightning_rtx._frontends.due import tolerating_empty_epoch
from lightning_rtx._session import Session, signals
from lightning_rtx._session.receiving import checkpoint_of_rank_zero
from lightning_rtx._session.saving import FolderSave


class Checkpoints(Trainer):  # type: ignore[misc]
    """The methods of `RTXTrainer` that save, resume and stop."""

    accelerator: Any
    control: Any
    _rtx_due: dict[str, bool]
    """What is still to do for the latest step: its evaluation, and the end of its epoch."""
    _rtx_weights: Any = None
    """During `save_model`, the whole and exact weights, where the model's own are not."""
    _rtx_is_ours = True
    """False if the stock Trainer has saved over our checkpoint."""

    @property
    def _rtx_session(self) -> Session:
        return self.accelerator._session

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """All ranks resume from rank 0's checkpoint. A signal ends it with `SystemExit`."""
        given, folder = resume_from_checkpoint, self.args.output_dir
        path = os.path.isdir(folder) and get_last_checkpoint(folder) if given is True else given
        comm, self._rtx_due = self._rtx_session.world.comm(), {}
        check_link(self._rtx_session.world.device)
        with contextlib.ExitStack() as stack:
            found = stack.enter_context(
                checkpoint_of_rank_zero(comm, Path(path) if path else None, is_latest=True)
            )
            if found:
                self._rtx_is_ours = _folders.check(found)
            overrides = stack.enter_context(contextlib.closing(Overrides()))
            overrides.put(self.callback_handler, "on_train_begin", self._begin_training)
            overrides.put(self.callback_handler, "on_epoch_end", self._end_epoch)
            overrides.put(self.callback_handler, "on_train_end", self._end_training)
            stack.callback(lambda: self.accelerator._loop.release_signals())
            try:
                return super().train(str(found) if found else given, *args, **kwargs)
            except RuntimeError:
                with self._rtx_session.models.explaining():  # which it has only by now
                    raise

    def _begin_training(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Do what was due when the checkpoint was saved, which the stock Trainer leaves out."""
        self.accelerator._loop.catch_signals()
        self._rtx_session.position = lambda: {"global_step": self.state.global_step}
        self._rtx_session.models.sync.expect(self.state.max_steps)
        self.control, due = original(*args, **kwargs), self._rtx_due
        if due.get("evaluates"):
            self.control.should_evaluate = True
            self._run_due()
        if due.get("ends_epoch"):
            for event in (self.callback_handler.on_epoch_begin, self.callback_handler.on_epoch_end):
                with tolerating_empty_epoch("on_epoch_end"):
                    self.control = event(self.args, self.state, self.control)
            self._run_due()
        return self.control

    def _end_training(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.accelerator.synchronize_workers()
        return original(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._rtx_session.models.synchronize()
        return super().evaluation_loop(*args, **kwargs)

    def _run_due(self) -> None:
        loss, epoch = torch.zeros((), device=self.args.device), int(self.state.epoch)
        private.after_step(self)(loss, None, self.model_wrapped, None, epoch, None, time.time())

    def _end_epoch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._rtx_due["has_ended_epoch"] = True
        return original(*args, **kwargs)

    @private.after_step.override
    def _stop_if_asked(
        self, loss: Any, norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        control, stops = self.control, bool(self._rtx_session.stop)
        if stops or control.should_evaluate or control.should_save or control.should_training_stop:
            self.accelerator.synchronize_workers()
        is_last = self.state.epoch is not None and float(self.state.epoch).is_integer()
        ends_epoch = is_last and not getattr(self, "_rtx_due", {}).get("has_ended_epoch")
        # An evaluation may outlast the launcher's patience, so it waits for the resumed run.
        evaluates = stops and control.should_evaluate and not control.should_training_stop
        self._rtx_due = {"evaluates": evaluates, "ends_epoch": ends_epoch}
        control.should_evaluate &= not evaluates
        with contextlib.closing(Overrides()) as overrides:
            if stops:
                control.should_save = False
                overrides.set(self.args, "save_only_model", False)
            private.after_step(super())(loss, norm, model, trial, *args, **kwargs)
            if not stops:
                return
            private.save_checkpoint(self)(model, trial)
        self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        if self.is_world_process_zero():
            signals.log_stop(self.state.global_step, self._folder(trial))
        raise SystemExit(*signals.exit_status())

    def _folder(self, trial: Any) -> Path:
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        return Path(private.output_dir(self)(trial), name)

    @private.save_checkpoint.override
    def _save_whole_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.closing(_Redirected(self, self._folder(trial))) as redirected:
            result = private.save_checkpoint(super())(model, trial, *args, **kwargs)
            redirected.finish()
        return result

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """With sharding, all ranks call this together. The stock method acts on the first alone."""
        session = self._rtx_session
        session.models.synchronize()
        if session.models.store.gathers_weights and (self.args.should_save or self._rtx_is_sharded):
            with session.checkpoint.saving(writes=self.args.should_save):
                self._rtx_weights = self.accelerator.get_state_dict(self.model)
        try:
            super().save_model(*args, **kwargs)
        finally:
            self._rtx_weights = None

    @property
    def _rtx_is_sharded(self) -> bool:
        return bool(self._rtx_session.models.layout.stage)

    @private.save_optimizer.override
    def _save_whole_optimizer(self, output_dir: str) -> None:
        if self._rtx_is_sharded and not self.args.should_save:
            with self._rtx_session.checkpoint.saving(writes=False):
                self.optimizer.state_dict()
        private.save_optimizer(super())(output_dir)

    @private.load_optimizer.override
    def _load_optimizer_on_the_host(self, checkpoint: str | None) -> None:
        """The stock method would put the whole state on each card."""
        session, device = self._rtx_session, self.args.device
        if session.models.store.moves_state:
            private.arguments_device.set(self.args, torch.device("cpu"))
        try:
            with checkpoints.mapping_files(session):
                private.load_optimizer(super())(checkpoint)
        finally:
            private.arguments_device.set(self.args, device)

    @private.save_model.override
    def _save_with_masters(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        is_ours = state_dict is None and self._rtx_weights is not None
        private.save_model(super())(output_dir, self._rtx_weights if is_ours else state_dict)
        if not is_ours or self._rtx_session.amp.level != "o2":
            return
        # It wrote the half weights' dtype, to which `from_pretrained` would round the masters.
        path = Path(output_dir or self.args.output_dir, "config.json")
        if self.args.should_save and path.exists():
            content = json.loads(path.read_bytes()) | {"dtype": "float32"}
            with replacing(path) as file:
                file.write(json.dumps(content, indent=2).encode() + b"\n")

    @private.save_scaler.override
    def _save_our_state(self, output_dir: str) -> None:
        due = getattr(self, "_rtx_due", {})
        checkpoints.save(self._rtx_session, output_dir, writes=self.args.should_save, due=due)

    @private.load_scaler.override
    def _load_our_state(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            saved = checkpoints.load(self._rtx_session, checkpoint, is_ours=self._rtx_is_ours)
            self._rtx_due = saved.get("due", {})


class _Redirected:
    """Sends the files of the stock `_save_checkpoint` to a draft, until it has written the last.

    So its rotation, its upload and a subclass's own code all find the checkpoint in its place.
    """

    def __init__(self, trainer: Any, folder: Path) -> None:
        self._trainer, self._folder, self._overrides = trainer, folder, Overrides()
        self._save: FolderSave | None = None
        self._overrides.put(trainer, "save_model", self._begin)

    def _begin(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        if self._save or not is_called_by(private.save_checkpoint(Trainer), depth=1):
            original(*args, **kwargs)
            return
        models, writes = trainer._rtx_session.models, trainer.args.should_save
        models.barrier.was_joint = True  # the Trainer saves on all ranks
        self._save = FolderSave(models, self._folder, writes=writes)
        for writer in (private.save_optimizer, private.save_scaler, private.save_rng):
            self._overrides.put(trainer, writer, partial(self._write, writer is private.save_rng))
        self._overrides.put(trainer.state, "save_to_json", self._write_state)
        self._write(False, original, *args, **kwargs)
        if trainer.args.save_only_model and not writes:  # a barrier may lie before our next turn
            self._save.written(may_commit=False)

    def _write(
        self, is_last: bool, original: Callable[..., Any], _: str, *args: Any, **kwargs: Any
    ) -> None:
        assert self._save is not None
        with self._save.writing():
            original(str(self._save.path), *args, **kwargs)
        if is_last and not self._trainer.args.should_save:
            self.finish()

    def _write_state(self, _: object, path: str) -> None:
        assert self._save is not None
        self._overrides.close()
        self._note_if_best()
        with self._save.writing():
            self._trainer.state.save_to_json(str(self._save.path / os.path.basename(path)))
        self.finish()

    def finish(self) -> None:
        self._overrides.close()
        if self._save:
            self._save.finish()
            self._note_if_best()

    def _note_if_best(self) -> None:
        """The Trainer notes a best checkpoint only if it finds the folder."""
        if (state := self._trainer.state).best_global_step == state.global_step:
            state.best_model_checkpoint = str(self._folder)

    def close(self) -> None:
        self._overrides.close()
        if self._save and not self._save.is_over:
            self._save.abandon()
