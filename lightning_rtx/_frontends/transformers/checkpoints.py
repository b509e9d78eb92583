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
from transformers import PrinterCallback, ProgressCallback, Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from lightning_rtx._checkpoint import appearing_whole
from lightning_rtx._compat import Overrides
from lightning_rtx._compat import transformers as private
from lightning_rtx._config.storage import replacing
from lightning_rtx._frontends.accelerate.checkpoints import mapping_files
from lightning_rtx._frontends.resumed_hooks import tolerating_empty_epoch
from lightning_rtx._session import Session, check_link, log_stop


class Checkpoints(Trainer):  # type: ignore[misc]
    """The methods of `RTXTrainer` that save, resume and stop."""

    accelerator: Any
    control: Any
    _rtx_due: dict[str, bool]
    """What is still to do for the latest step: its evaluation, and the end of its epoch."""
    _rtx_weights: Any = None
    """During `save_model`, the whole and exact weights, where the model's own are not."""

    @property
    def _rtx_session(self) -> Session:
        return self.accelerator._session

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """All ranks resume from rank 0's checkpoint. SIGTERM ends the process after a save."""
        name = "resume_from_checkpoint"
        given, folder = args[0] if args else kwargs.get(name), self.args.output_dir
        path = _latest_in(folder) if given is True else Path(given) if given else None
        latest = partial(_latest_in, path.parent) if path else partial(_latest_in, folder)
        self._rtx_due = {}
        check_link(self._rtx_session.world.device)
        with contextlib.ExitStack() as stack:
            loading = self._rtx_session.checkpointer.loading(path, latest=latest, is_latest=True)
            found = stack.enter_context(loading)
            if found != path:  # otherwise the arguments stay as they are, for a subclass's defaults
                resumed = found and str(found)
                if args:
                    args = resumed, *args[1:]
                else:
                    kwargs[name] = resumed
            overrides = stack.enter_context(contextlib.closing(Overrides()))
            overrides.put(self.callback_handler, "on_train_begin", self._begin_training)
            overrides.put(self.callback_handler, "on_epoch_end", self._end_epoch)
            overrides.put(self.callback_handler, "on_train_end", self._end_training)
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, PrinterCallback | ProgressCallback):
                    overrides.put(callback, "on_log", _without_our_metrics)
            stack.callback(lambda: self._rtx_session.release_signals())
            try:
                return super().train(*args, **kwargs)
            except RuntimeError:
                with self._rtx_session.explaining():  # a search of hyperparameters replaces it
                    raise

    def _begin_training(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """With elasticity, do what was due when the checkpoint was saved."""
        self._rtx_session.compare_counters(lambda: {"global_step": self.state.global_step})
        self._rtx_session.warn_if_too_few_steps(lambda: self.state.max_steps)
        self.control = original(*args, **kwargs)
        self._rtx_session.catch_signals(only_unhandled=True)
        due = self._rtx_due if self._rtx_session.data else {}
        if due.get("evaluates"):
            self.control.should_evaluate = True
            self._run_due()
        if due.get("ends_epoch"):
            with tolerating_empty_epoch("on_epoch_end"):
                self.control = self.callback_handler.on_epoch_end(
                    self.args, self.state, self.control
                )
            self._run_due()
        return self.control

    def _end_training(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.accelerator.synchronize_workers()
        return original(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._rtx_session.synchronize_workers("unknown")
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
        control, stops = self.control, self._rtx_session.is_stopping
        if stops or control.should_evaluate or control.should_save or control.should_training_stop:
            self.accelerator.synchronize_workers()
        is_last = self.state.epoch is not None and float(self.state.epoch).is_integer()
        ends_epoch = is_last and not getattr(self, "_rtx_due", {}).get("has_ended_epoch")
        # An evaluation may outlast the launcher's patience, so it is left to an elastic resume.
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
            log_stop(self.state.global_step, self._folder(trial))
        # A launcher ends all ranks as soon as one has ended, and the first may still be writing.
        self.accelerator.wait_for_everyone()
        self._rtx_session.end_by_signal()

    def _folder(self, trial: Any) -> Path:
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        return Path(private.output_dir(self)(trial), name)

    @private.save_checkpoint.override
    def _save_whole_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
        """The Trainer writes its state last. The commit follows, before its upload and rotation."""
        checkpointer = self._rtx_session.checkpointer
        own_files = [f"rng_state_{self.args.process_index}.pth"]
        with (
            checkpointer.saving("unknown", writes=self.args.should_save),
            checkpointer.writing_folder(self._folder(trial), own_files, "all") as save,
            contextlib.closing(Overrides()) as overrides,
        ):

            def write_state(original: Callable[[str], None], path: str) -> None:
                if not (save and Path(path).parent == self._folder(trial)):
                    original(path)
                    return
                overrides.close()
                save.sync()
                original(path)
                save.commit()

            overrides.put(self.state, "save_to_json", write_state)
            return private.save_checkpoint(super())(model, trial, *args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """The stock method acts on the first rank alone. Others that come send their shards."""
        checkpointer, writes = self._rtx_session.checkpointer, self.args.should_save
        with checkpointer.saving("unknown", writes=writes):
            if checkpointer.replaces_weights and (writes or self._rtx_session.sharding_stage):
                self._rtx_weights = self.accelerator.get_state_dict(self.model)
            try:
                super().save_model(*args, **kwargs)
            finally:
                self._rtx_weights = None

    @private.save_optimizer.override
    def _save_whole_optimizer(self, output_dir: str) -> None:
        if self._rtx_session.sharding_stage and not self.args.should_save:
            with self._rtx_session.checkpointer.saving("unknown", writes=False):
                self.optimizer.state_dict()
        private.save_optimizer(super())(output_dir)

    @private.save_rng.override
    def _save_whole_random_state(self, output_dir: str) -> None:
        """The Trainer goes on without a rank's file, but fails on one that was cut short."""
        with appearing_whole(Path(output_dir), self.args.process_index) as place:
            private.save_rng(super())(str(place))

    @private.load_optimizer.override
    def _load_optimizer_on_the_host(self, checkpoint: str | None) -> None:
        """The stock method would put the whole state on each card."""
        session, device = self._rtx_session, self.args.device
        if session.checkpointer.loads_on_host:
            private.arguments_device.set(self.args, torch.device("cpu"))
        try:
            with mapping_files(session):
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
        checkpointer = self._rtx_session.checkpointer
        with checkpointer.saving("unknown", writes=self.args.should_save):
            checkpointer.write_run_state(Path(output_dir), due=due)

    @private.load_scaler.override
    def _load_our_state(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            saved = self._rtx_session.checkpointer.read_run_state(Path(checkpoint))
            self._rtx_due = saved.get("due", {})


def _latest_in(folder: str | Path) -> Path | None:
    found = os.path.isdir(folder) and get_last_checkpoint(folder)
    return Path(found) if found else None


def _without_our_metrics(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For the callbacks that print the logs, since the standard output is the script's."""
    logs = kwargs.get("logs") or {}
    theirs = {name: value for name, value in logs.items() if not name.startswith("rtx/")}
    return original(*args, **kwargs | {"logs": theirs} if len(theirs) < len(logs) else kwargs)
