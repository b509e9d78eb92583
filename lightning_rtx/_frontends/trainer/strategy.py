"""The Trainer's strategy. It begins and closes each `Session`, and lets it set DDP up."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import pytorch_lightning
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.nn import Module
from torch.optim import Optimizer

from lightning_rtx._compat import Overrides, is_called_by
from lightning_rtx._compat import lightning as private
from lightning_rtx._compat import lightning_loops as loops
from lightning_rtx._compat.lightning import framework_of
from lightning_rtx._config import ConfigSource, accumulation_for
from lightning_rtx._errors import AGREED_ERRORS, ConfigError
from lightning_rtx._frontends.lightning import StrategyBase
from lightning_rtx._frontends.trainer.elasticity import ElasticityCallback
from lightning_rtx._frontends.trainer.lockstep import Lockstep, stop_together_on_signals
from lightning_rtx._frontends.trainer.resume import Due
from lightning_rtx._frontends.trainer.training_step import NoBatch
from lightning_rtx._params import has_meta_tensors, make_whole
from lightning_rtx._session import tuning
from lightning_rtx._session.ddp import check_static_graph
from lightning_rtx._session.trial import Subject
from lightning_rtx._transforms import qat

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object

_CONFIG = "lightning_rtx_config"
_SAVES = pl.Trainer.save_checkpoint, pytorch_lightning.Trainer.save_checkpoint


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
        if (method := private.start_method(self)) != "popen":
            kind = _Launcher if isinstance(self, pl.strategies.DDPStrategy) else _OlderLauncher
            private.launcher.set(self, kind(self, start_method=method))

    def setup_distributed(self) -> None:
        self._start_group(super().setup_distributed)

    def setup_environment(self) -> None:
        super().setup_environment()
        self._configure_plugin()
        self._plugin._begin_run(self.config, self._world())
        self._has_failed = self._has_started = False
        self._loads_late = None
        self._overrides.close()
        connector = loops.checkpoint_connector(self._trainer)
        self._overrides.put(connector, "resume_start", self._resume_as_rank_zero)
        if self._is_fitting:
            self._check_tuning()
            self._prepare_weight_averaging()
            self._merge_gradients()
            self._add_elasticity_callback()

    def _resume_as_rank_zero(
        self, original: Callable[..., None], checkpoint_path: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Each rank has looked for `"last"` on its own disk, and may have found nothing."""
        path = Path(checkpoint_path) if isinstance(checkpoint_path, str | Path) else None
        is_latest = path is not None and path.name.startswith(("last", "hpc_ckpt_"))
        comm = self._world().comm()
        with (
            self._session.checkpoint.loading(path, is_latest=is_latest) as found,
            self._mapping_checkpoints(),
        ):
            original(checkpoint_path if found in (None, path) else str(found), *args, **kwargs)
        first = comm.broadcast_object(path and checkpoint_path, 0)
        if found != path:  # a received copy is gone by now
            loops.loaded_path.set(loops.checkpoint_connector(self._trainer), first)

    def _check_tuning(self) -> None:
        module = self._trainer.lightning_module
        takes_iterator = is_param_in_hook_signature(
            module.training_step, "dataloader_iter", explicit=True
        )
        if self.config.tuning.enable and (takes_iterator or not module.automatic_optimization):
            raise ConfigError(
                "tuning cannot be used with manual optimisation or dataloader_iter: it runs "
                "training_step on a copy, which would step the real optimizers or use up the data."
            )

    def _prepare_weight_averaging(self) -> None:
        """Lightning's callbacks that average weights copy the model before any transform."""
        trainer, sharding, models = self._trainer, self.config.sharding, self._session.models
        stock = framework_of(trainer).callbacks
        kinds = loops.weight_averaging(trainer), stock.StochasticWeightAveraging
        if not (found := [each for each in trainer.callbacks if isinstance(each, kinds)]):
            return
        highest = max(sharding.tuning_range or [3]) if sharding.enable_tuning else sharding.stage
        if models.layout.stage and highest > 2:
            raise ConfigError(
                f"{type(found[0]).__name__} cannot be used with sharding.stage {highest}, since it "
                "reads whole weights between steps. Use stage 1 or 2."
            )
        # They pair buffers by position, so their copy needs qat's too. Faults are reported later,
        # when the model has all of its layers.
        with contextlib.suppress(ConfigError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            models.transforms.quantize(trainer.lightning_module)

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

    def _add_elasticity_callback(self) -> None:
        callbacks = self._trainer.callbacks
        found = [item for item in callbacks if isinstance(item, ElasticityCallback)]
        if len(found) > 1:
            raise ConfigError("The Trainer has two ElasticityCallbacks. Keep one.")
        if not found and self.config.elasticity.enabled:
            callbacks.insert(0, ElasticityCallback())

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        if self._is_fitting:
            stop_together_on_signals(trainer, self._session, self._overrides)
            callbacks = self._trainer.callbacks
            is_elastic = any(isinstance(each, ElasticityCallback) for each in callbacks)
            self._plugin._due = Due(trainer, self._overrides) if is_elastic else None
            self._session.position = lambda: {
                "global_step": trainer.global_step,
                "the epoch": trainer.current_epoch,
            }
            if self.world_size > 1:
                Lockstep(trainer, self._session, self._overrides)
                validation = trainer.fit_loop.epoch_loop.val_loop
                self._overrides.put(validation, "on_run_start", self._with_one_model)
                self._overrides.put(validation, "on_run_end", self._end_validation)
                self._overrides.put(trainer.fit_loop, "on_run_end", self._with_one_model)

    def _with_one_model(self, original: Callable[[], Any]) -> Any:
        """This comes before the hooks, in which a callback may swap weights or save them."""
        self.synchronize_workers()
        return original()

    def _end_validation(self, original: Callable[[], Any]) -> Any:
        self._session.models.sync.end_evaluation()
        return original()

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._session.models.worker_ring:
            self._session.models.sync.expect(self._trainer.estimated_stepping_batches)
        if self._plugin._due:
            self._plugin._due.catch_up()

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        with self._collective():
            return super().reduce(*args, **kwargs)

    @contextlib.contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """Lightning calls `configure_model` in this context."""
        store, module = self._session.models.store, self._trainer.lightning_module
        with store.building(module) if self._is_fitting else contextlib.nullcontext():
            yield

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        """A model on the meta device gets its memory in `setup`. The answer holds for the run."""
        if self._loads_late is None and self._plugin and (module := self.lightning_module):
            self._loads_late = self._session.models.layout.stage == 3 and has_meta_tensors(module)
        return bool(self._loads_late)

    def model_to_device(self) -> None:
        is_sharded = self._is_fitting and self._session.models.layout.stage > 2
        if not is_sharded or self.config.tuning.enable:
            make_whole(self._trainer.lightning_module)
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
        if not self._session.untuned:
            return
        trainer = self._trainer

        def call(twin: Any, copied: Any) -> Any:
            if isinstance(batch, NoBatch):
                return None
            output = loops.training_step_of(twin, trainer, copied, batch_idx)
            return output.get("loss") if isinstance(output, dict) else output

        module, accumulation = trainer.lightning_module, trainer.accumulate_grad_batches
        subject = Subject(module, call, ([batch], {}), accumulation, shared=[trainer])
        if not tuning.tune(self._session, subject, Path(trainer.default_root_dir)):
            raise private.tuner_exit(framework_of(trainer).utilities.exceptions)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        self._session.models.synchronize(is_joint=is_called_by(*_SAVES) and not sys.exc_info()[1])
        with self._saving():
            return self._session.checkpoint.model_state(self.lightning_module)

    def _saving(self) -> AbstractContextManager[None]:
        return self._session.checkpoint.gathering(
            writes=self.is_global_zero or not is_called_by(*_SAVES)
        )

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._session.models.layout.stage:
            with self._session.checkpoint.gathering(writes=self.is_global_zero):
                return self._session.checkpoint.optimizer_state(optimizer)
        return super().optimizer_state(optimizer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if not self.config.offload.enable:
            super().load_optimizer_state_dict(checkpoint)
            return
        # Lightning would then move the state to the card.
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict)
        self._session.models.transforms.quantize(module := self._trainer.lightning_module)
        qat.load_ranges(module, checkpoint.get(qat.CHECKPOINT_KEY, {}))

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self.lightning_module and (ranges := qat.ranges_of(self.lightning_module)):
            checkpoint = checkpoint | {qat.CHECKPOINT_KEY: ranges}
        self._save(checkpoint, filepath, storage_options)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        is_at_setup = isinstance(exception, ConfigError) and not self._has_started
        self._has_failed = not (is_at_setup or isinstance(exception, AGREED_ERRORS))
        self._session.close(exception)

    def teardown(self) -> None:
        self._overrides.close()
        if self._plugin:
            self._session.position = dict
            models = self._session.models
            models.synchronize()  # a callback may have put each worker's own average in place
            models.release(orderly=not self._has_failed)
            if private.start_method(self) != "popen" and not self._has_failed:
                models.store.restore_exact()  # the main process gets only the `state_dict`
                make_whole(self._trainer.lightning_module)
            self._session.close()
        super().teardown()


class _WithOurResults:
    """Brings back from spawned ranks what a `state_dict` lacks: qat's ranges, the tuned config."""

    def get_extra_results(self, trainer: Any) -> dict[str, Any]:
        extra = super().get_extra_results(trainer)  # type: ignore[misc]
        ranges = qat.ranges_of(trainer.lightning_module)
        return extra | {qat.CHECKPOINT_KEY: ranges, _CONFIG: trainer.strategy.config.to_dict()}

    def update_main_process_results(self, trainer: Any, extra: dict[str, Any]) -> None:
        super().update_main_process_results(trainer, extra)  # type: ignore[misc]
        if trainer.strategy.config.tuning.enable:
            for name, section in extra[_CONFIG].items():
                setattr(trainer.strategy.config, name, section)
        if ranges := extra[qat.CHECKPOINT_KEY]:
            if (config := trainer.strategy.config.qat).enable:
                qat.apply(trainer.lightning_module, config)
            qat.load_ranges(trainer.lightning_module, ranges)


_StockLauncher: Any = private.spawning_launcher(pl.strategies.launchers)
_OlderStockLauncher: Any = private.spawning_launcher(pytorch_lightning.strategies.launchers)


class _Launcher(_WithOurResults, _StockLauncher):  # type: ignore[misc]
    """The launcher of spawned and forked ranks for `lightning.pytorch`."""


class _OlderLauncher(_WithOurResults, _OlderStockLauncher):  # type: ignore[misc]
    """The same for `pytorch_lightning`."""
