"""The Trainer's strategy. It begins and closes each `Session`, and lets it set DDP up."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from torch.nn import Module
from torch.optim import Optimizer

from lightning_rtx._checkpoint import RANGES_KEY, load_ranges, ranges_of
from lightning_rtx._compat import Overrides
from lightning_rtx._compat import lightning as private
from lightning_rtx._compat import lightning_loops as loops
from lightning_rtx._compat.lightning import framework_of
from lightning_rtx._config import ConfigSource, accumulation_for
from lightning_rtx._errors import AGREED_ERRORS, ConfigError
from lightning_rtx._frontends.lightning import StrategyBase, calling_ranks, saving_ranks
from lightning_rtx._frontends.trainer.elasticity import ElasticityCallback, takes_iterator
from lightning_rtx._frontends.trainer.launcher import _Launcher, _OlderLauncher
from lightning_rtx._frontends.trainer.lockstep import Lockstep
from lightning_rtx._frontends.trainer.loop_patches import LoopPatches
from lightning_rtx._frontends.trainer.resume import PendingEpochWork
from lightning_rtx._frontends.trainer.stopping import StopOnSignal
from lightning_rtx._frontends.trainer.training_step import NoBatch
from lightning_rtx._session import Session, Subject, check_static_graph

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object


class TrainerStrategy(StrategyBase, _Base):
    """Mixed into the `DDPStrategy` of either import of Lightning."""

    strategy_name = "rtx"

    def __init__(
        self,
        config: ConfigSource = None,
        *,
        gradient_as_bucket_view: bool | None = None,
        **ddp_kwargs: Any,
    ) -> None:
        # Named, since LightningCLI would otherwise pass DDP's default as if the user had set it.
        if gradient_as_bucket_view is not None:
            ddp_kwargs["gradient_as_bucket_view"] = gradient_as_bucket_view
        super().__init__(config, **ddp_kwargs)

    def _set_up(self, config: ConfigSource, given: dict[str, Any]) -> None:
        super()._set_up(config, given)
        self._merged: tuple[int, int] | None = None
        """The Trainer's accumulation before and after the config changed it."""
        self._overrides = Overrides()
        self._has_started = self._has_failed = False
        self._loads_late: bool | None = None

    def _take_over(self, config: ConfigSource) -> None:
        super()._take_over(config)
        self.precision_plugin = private.precision_plugin(self)
        private.configure_launcher(self)()

    @property
    def precision_plugin(self) -> Any:
        return self._plugin or self._precision_class._plugins.Precision()

    @precision_plugin.setter
    def precision_plugin(self, plugin: Any) -> None:
        private.precision_plugin.set(self, self._take_plugin(plugin))

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def _is_fitting(self) -> bool:
        return self._trainer.state.fn == "fit"

    @private.configure_launcher.override
    def _configure_our_launcher(self) -> None:
        private.configure_launcher(super())()
        method = private.start_method(self)
        if method != "popen":
            kind = _Launcher if isinstance(self, pl.strategies.DDPStrategy) else _OlderLauncher
            private.launcher.set(self, kind(self, start_method=method))

    def setup_distributed(self) -> None:
        self._start_group(super().setup_distributed)

    def setup_environment(self) -> None:
        super().setup_environment()
        self._configure_plugin()
        self._has_failed = self._has_started = False
        self._loads_late = None
        self._overrides.close()
        callback = self._elasticity_callback() if self._is_fitting else None
        data = callback._plan_fit(self._trainer) if callback else None
        self._plugin._begin_run(self.config, self._world(), data)
        patches = LoopPatches(load_checkpoint=self._resume_as_rank_zero)
        patches.install(self._trainer, self._overrides)
        if self._is_fitting:
            self._check_tuning()
            self._prepare_weight_averaging()
            self._merge_gradients()

    def _resume_as_rank_zero(
        self, original: Callable[..., None], checkpoint_path: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Each rank has looked for `"last"` on its own disk, and may have found nothing."""
        path = Path(checkpoint_path) if isinstance(checkpoint_path, str | Path) else None
        is_latest = path is not None and path.name.startswith(("last", "hpc_ckpt_"))
        with (
            self._session.checkpointer.loading(path, is_latest=is_latest) as found,
            self._mapping_checkpoints(),
        ):
            original(checkpoint_path if found in (None, path) else str(found), *args, **kwargs)
        first = self.broadcast(path and checkpoint_path)
        if found != path:  # a received copy is gone by now
            loops.loaded_path.set(loops.checkpoint_connector(self._trainer), first)

    def _check_tuning(self) -> None:
        module = self._trainer.lightning_module
        is_by_hand = takes_iterator(module) or not module.automatic_optimization
        if self.config.tuning.enable and is_by_hand:
            raise ConfigError(
                "tuning cannot be used with manual optimisation or dataloader_iter: it runs "
                "training_step on a copy, which would step the real optimizers or use up the data."
            )

    def _prepare_weight_averaging(self) -> None:
        """Lightning's callbacks that average weights copy the model before any transform."""
        trainer, sharding, session = self._trainer, self.config.sharding, self._session
        stock = framework_of(trainer).callbacks
        kinds = loops.weight_averaging(trainer), stock.StochasticWeightAveraging
        found = [each for each in trainer.callbacks if isinstance(each, kinds)]
        if not found:
            return
        highest = max(sharding.tuning_range or [3]) if sharding.enable_tuning else sharding.stage
        if session.sharding_stage and highest > 2:
            raise ConfigError(
                f"{type(found[0]).__name__} cannot be used with sharding.stage {highest}, since it "
                "reads whole weights between steps. Use stage 1 or 2."
            )
        # They pair buffers by position, so their copy needs qat's too. Faults are reported later,
        # when the model has all of its layers.
        with contextlib.suppress(ConfigError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            session.quantize(trainer.lightning_module)

    def _merge_gradients(self) -> None:
        trainer, merge = self._trainer, self.config.gradient_merge
        if merge.enable and not trainer.lightning_module.automatic_optimization:
            raise ConfigError(
                "gradient_merge cannot be used with manual optimisation, where training_step "
                "decides when to step. Accumulate there, and turn the section off."
            )
        flag = trainer.accumulate_grad_batches
        if self._merged and flag == self._merged[1]:
            flag = self._merged[0]
        trainer.accumulate_grad_batches = accumulation_for(flag, "accumulate_grad_batches", merge)
        self._merged = flag, trainer.accumulate_grad_batches

    def _elasticity_callback(self) -> ElasticityCallback | None:
        """Return the Trainer's, after adding one if the config asks for elasticity."""
        callbacks = self._trainer.callbacks
        found = [item for item in callbacks if isinstance(item, ElasticityCallback)]
        if len(found) > 1:
            raise ConfigError("The Trainer has two ElasticityCallbacks. Keep one.")
        if not found and self.config.elasticity.enabled:
            found.append(ElasticityCallback())
            callbacks.insert(0, found[0])
        return found[0] if found else None

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        if self._is_fitting:
            self._session.compare_counters(
                lambda: {"global_step": trainer.global_step, "the epoch": trainer.current_epoch}
            )
            self._patch_fit(trainer, self._session)

    def _patch_fit(self, trainer: pl.Trainer, session: Session) -> None:
        stop = StopOnSignal(trainer, session)
        LoopPatches(
            register_signal_handlers=stop.register_handlers,
            on_sigterm=stop.on_sigterm,
            on_requeue_signal=stop.on_requeue_signal,
            broadcast_sigterm=lambda _: None,
            after_batch=stop.after_batch,
        ).install(trainer, self._overrides)
        if session.data:
            work = self._plugin._epoch_work = PendingEpochWork(trainer)
            LoopPatches(
                step_schedulers=work.step_schedulers,
                call_validation_end_hooks=work.call_validation_end_hooks,
                end_epoch=work.end_epoch,
                profile_hook=work.note_hook,
            ).install(trainer, self._overrides)
        if self.world_size > 1:
            lockstep = Lockstep(trainer, session)
            LoopPatches(
                run_epoch=lockstep.run_epoch,
                start_batch=lockstep.start_batch,
                start_validation=self._with_one_model,
                finish_validation=self._finish_validation,
                end_fit=self._with_one_model,
            ).install(trainer, self._overrides)

    def _with_one_model(self, original: Callable[[], Any]) -> Any:
        self.synchronize_workers()
        return original()

    def _finish_validation(self, original: Callable[[], Any]) -> Any:
        self._session.end_evaluation()
        return original()

    def on_train_start(self) -> None:
        super().on_train_start()
        self._session.warn_if_too_few_steps(lambda: self._trainer.estimated_stepping_batches)
        if self._plugin._epoch_work:
            self._plugin._epoch_work.catch_up()

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        with self._collective():
            return super().reduce(*args, **kwargs)

    @contextlib.contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """Lightning calls `configure_model` in this context."""
        module = self._trainer.lightning_module
        sharding = self._session.building(module) if self._is_fitting else contextlib.nullcontext()
        with sharding, self._building_on_card():
            yield

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        """A model on the meta device gets its memory in `setup`. The answer holds for the run."""
        if self._loads_late is None and self._latest_session and self.lightning_module:
            self._loads_late = self._latest_session.will_materialise(self.lightning_module)
        return bool(self._loads_late)

    def model_to_device(self) -> None:
        session = self._latest_session
        if session and session.moves_models and self._is_fitting:
            return
        if session:
            session.make_whole(self._trainer.lightning_module)
        super().model_to_device()

    def configure_ddp(self) -> None:
        self._check_no_other_hook()
        self._session.prepare_model(
            self._trainer.lightning_module,
            private.ddp_kwargs(self),
            self._wrap,
            accumulate_grad_batches=self._trainer.accumulate_grad_batches,
        )

    def _wrap(self, keywords: dict[str, Any]) -> Module:
        """Let the stock strategy set its DDP up with these keywords, in place of the user's."""
        if self._stands_for_one_device:
            return self._trainer.lightning_module
        given = private.ddp_kwargs(self)
        private.ddp_kwargs.set(self, keywords)
        try:
            super().configure_ddp()
        finally:
            private.ddp_kwargs.set(self, given)
        assert self.model is not None
        return self.model

    @private.setup_model.override
    def _set_model_up(self, model: Module) -> Module:
        return self._make_ddp(model, private.ddp_kwargs(self))

    def process_dataloader(self, dataloader: object) -> object:
        """With the training loader, the accumulation and the plan are final."""
        trainer = self._trainer
        if trainer.training and not self._has_started:
            self._has_started = True
            is_static = private.ddp_kwargs(self).get("static_graph")
            check_static_graph(is_static, trainer.accumulate_grad_batches)
            framework_of(trainer).utilities.rank_zero_info(self._session.start_line())
        return super().process_dataloader(dataloader)

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        batch = super().batch_to_device(batch, *args, **kwargs)
        module = self.lightning_module
        if batch is None and module and module.trainer.training and module.automatic_optimization:
            return NoBatch() if self.world_size > 1 or self._session.data else None
        return batch

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if not self._session.awaits_tuning:
            return
        trainer = self._trainer

        def call(twin: Any, copied: Any) -> Any:
            if isinstance(batch, NoBatch):
                return None
            output = loops.training_step_of(twin, trainer, copied, batch_idx)
            return output.get("loss") if isinstance(output, dict) else output

        module, accumulation = trainer.lightning_module, trainer.accumulate_grad_batches
        subject = Subject(module, call, ([batch], {}), accumulation, shared=[trainer])
        if not self._session.tune(subject, Path(trainer.default_root_dir)):
            raise private.tuner_exit(framework_of(trainer).utilities.exceptions)

    def _saving(self, session: Session) -> AbstractContextManager[None]:
        """A script that asks the strategy for a state by itself gets it whole on every rank."""
        writes = self.is_global_zero or calling_ranks() == "unknown"
        return session.checkpointer.saving(saving_ranks(), writes=writes)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._latest_session is None:
            return super().lightning_module_state_dict()
        assert self.lightning_module is not None
        with self._saving(self._latest_session):
            return self._latest_session.checkpointer.model_state(self.lightning_module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if not (self._latest_session and self._latest_session.sharding_stage):
            return super().optimizer_state(optimizer)
        with self._saving(self._latest_session):
            return self._latest_session.checkpointer.optimizer_state(optimizer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if not self.config.offload.enable:
            super().load_optimizer_state_dict(checkpoint)
            return
        # Lightning would then move the state to the card.
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict)
        load_ranges(self._trainer.lightning_module, checkpoint.get(RANGES_KEY, {}), self.config)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self.lightning_module and (ranges := ranges_of(self.lightning_module)):
            checkpoint = checkpoint | {RANGES_KEY: ranges}
        if self._latest_session and self._latest_session.sharding_stage:
            with self._latest_session.checkpointer.saving(
                saving_ranks(), writes=self.is_global_zero
            ):
                checkpoint = self._latest_session.checkpointer.gathered(checkpoint)
        self._write(checkpoint, filepath, storage_options)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        is_at_setup = isinstance(exception, ConfigError) and not self._has_started
        self._has_failed = not (is_at_setup or isinstance(exception, AGREED_ERRORS))
        if self._latest_session:
            self._latest_session.close(exception)

    def teardown(self) -> None:
        self._overrides.close()
        if session := self._latest_session:
            # A callback may have put each worker's own average in place.
            session.synchronize_workers("unknown")
            session.release_models(orderly=not self._has_failed)
            if private.start_method(self) != "popen" and not self._has_failed:
                session.restore_exact_weights()  # the main process gets only the `state_dict`
                session.make_whole(self._trainer.lightning_module)
            session.close()
        super().teardown()
