"""The `Accelerator`: it translates its own methods into calls on the `Driver`."""

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from accelerate.utils import InitProcessGroupKwargs
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_rtx._accelerate import arguments, loader
from lightning_rtx._accelerate.checkpoints import Checkpoints
from lightning_rtx._accelerate.optimizer import GuardedOptimizer, SchedulerStart
from lightning_rtx._accelerate.window import Window
from lightning_rtx._comm.ring import Ring
from lightning_rtx._config import ConfigSource, accumulation_for, resolve_config
from lightning_rtx._data import loaders
from lightning_rtx._data.planner import BatchPlan
from lightning_rtx._errors import ConfigError, ElasticityConfigError
from lightning_rtx._loop.driver import Driver
from lightning_rtx._step import gradients, mode, start
from lightning_rtx._step.counts import Reduction
from lightning_rtx._step.scaler import LossScaler
from lightning_rtx._transforms.amp import Amp
from lightning_rtx._transforms.run import World
from lightning_rtx._tuning import deferred

_FLAG = "gradient_accumulation_steps"


class RTXAccelerator(Checkpoints):
    """An `Accelerator` with the ring, guarded steps and elasticity.

    Args:
        rtx: An `RTXConfig`, a mapping or a path. With none, the file named by
            `LIGHTNING_RTX_CONFIG` is read, else the defaults apply.
        **accelerator_kwargs: Any argument of `Accelerator`.
    """

    __module__ = "lightning_rtx.accelerate"
    ddp_handler: Any

    def __init__(self, rtx: ConfigSource = None, **accelerator_kwargs: Any) -> None:
        self._config = config = resolve_config(rtx)
        self.config = config
        """After tuning, it holds the winner."""
        arguments.refuse_other_engines(accelerator_kwargs)
        start.warn_of_shared_store()
        handlers = list(accelerator_kwargs.pop("kwargs_handlers", None) or ())
        with contextlib.ExitStack() as stack:
            if not any(isinstance(handler, InitProcessGroupKwargs) for handler in handlers):
                timeout = stack.enter_context(start.starting_group(config))
                handlers.append(InitProcessGroupKwargs(timeout=timeout))
            super().__init__(kwargs_handlers=handlers, **accelerator_kwargs)

        self.scaler = LossScaler()
        given, flag = mode.Given("GradScalerKwargs"), arguments.precision_of(self.mixed_precision)
        if self.scaler_handler is not None:
            given = mode.like_stock(given.to, self.scaler_handler.to_kwargs())
        self._precision, amp = mode.configure(self.scaler, flag, config.amp, given)
        self.state._mixed_precision = arguments.mixed_precision_of(self._precision)
        self.native_amp = self._precision != "32-true"  # Accelerate leaves it off for fp16 on CPU
        if config.ring.enable:
            arguments.refuse_other_hook(self.ddp_handler)

        self._driver = Driver(self.scaler)
        self._driver.transforms.amp = Amp(amp, self._precision)
        if self._driver.transforms.amp.is_guarded:
            self.native_amp = False  # the guard alone turns autocast on
        self._coming: list[nn.Module] = []
        self._driver.on_step, self._driver.will_announce = self._after_step, True
        self._seed: int | None = None
        self._evaluated: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._start()
        self._accumulate(accumulation_for(getattr(self, _FLAG), _FLAG, config.gradient_merge))
        if self._driver.run:
            self._driver.run.refuse_hand_set(_FLAG, getattr(self, _FLAG))
            self._accumulate(self._driver.run.plan.accumulation_steps)

    def _start(self) -> None:
        size = self.num_processes
        world = World(size, int(os.getenv("LOCAL_WORLD_SIZE") or size), self.device)
        self._driver.start(self._config, self.process_index, world, self._seed)
        self._scheduler_starts, self._has_loaded = [], False
        self._training_loader: object = None
        self._window = Window()

    def _accumulate(self, steps: int) -> None:
        start.refuse_static_accumulation(vars(self.ddp_handler) if self.ddp_handler else {}, steps)
        setattr(self, _FLAG, steps)

    @property
    def ring(self) -> Ring | None:
        """None with `ring.enable` off. All ranks make it together, at the latest in `prepare`."""
        return self._driver.open_ring()

    @property
    def plan(self) -> BatchPlan | None:
        """With elasticity. Final once the training loader is prepared."""
        return self._driver.plan

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        """With elasticity, the training loader is the first. In one call, the first shuffled."""
        found = [item for item in args if isinstance(item, DataLoader)]
        if found and self._driver.run and not self._driver.has_loader:
            self._training_loader = next(filter(loaders.is_shuffled, found), found[0])
        self._coming = [item for item in args if isinstance(item, nn.Module)]
        try:
            return super().prepare(*args, device_placement=device_placement)
        finally:
            self._coming = []

    def prepare_model(
        self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False
    ) -> Any:
        if model in self._evaluated and not evaluation_mode:
            # Accelerate would take it for prepared, and train it without averaging anything.
            self._evaluated.remove(model)
            self._models: list[nn.Module] = [each for each in self._models if each is not model]
            vars(model).pop("_is_accelerate_prepared", None)
            self.unwrap_model(model, keep_fp32_wrapper=False)
        is_prepared = getattr(model, "_is_accelerate_prepared", False)
        if evaluation_mode and not is_prepared:
            self._evaluated.add(model)
        if evaluation_mode or is_prepared:
            return super().prepare_model(model, device_placement, evaluation_mode)
        if self.num_processes > 1:
            facts = {"precision": self._precision, _FLAG: getattr(self, _FLAG)}
            start.require_same_run(self._config, model, self.device, **facts)
        driver, given = self._driver, self.ddp_handler.to_kwargs() if self.ddp_handler else {}
        driver.transforms.convert(model, self._coming)
        driver.transforms.cast_calls(model)
        if deferred.needs_lazy_ddp(driver):
            is_placed = device_placement if self._config.tuning.enable else False
            called = super().prepare_model(model, is_placed, evaluation_mode=True)  # without DDP
            vars(model).pop("_is_accelerate_prepared", None)  # as with DDP, only its wrapper is
            folder = Path(self.project_dir or ".")
            wrapper = prepared = deferred.wrap(
                driver, model, called, given, lambda: getattr(self, _FLAG), folder
            )
            prepared._is_accelerate_prepared = True  # type: ignore[assignment]
        else:
            handler = self.ddp_handler
            self.ddp_handler = arguments.tuned(handler, self._config, model)
            try:
                prepared = super().prepare_model(model, device_placement, evaluation_mode)
            finally:
                self.ddp_handler = handler
            driver.distribute(model, wrapper := getattr(prepared, "_orig_mod", prepared), given)
        driver.add_model(model, wrapper)
        return prepared

    @contextlib.contextmanager
    def autocast(self, autocast_handler: Any = None) -> Iterator[None]:
        stock = super().autocast(autocast_handler)
        with self._driver.transforms.casting(stock, self.device.type):
            yield

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        if not getattr(optimizer, "_is_accelerate_prepared", False):
            placement = self.device_placement if device_placement is None else device_placement
            optimizer = GuardedOptimizer(optimizer, placement, self._driver)
            optimizer._is_accelerate_prepared = True
        self._driver.add_optimizer(optimizer.optimizer)  # type: ignore[attr-defined]
        return super().prepare_optimizer(optimizer)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if prepared is not scheduler:
            self._scheduler_starts.append(SchedulerStart(prepared))
        return prepared

    def prepare_data_loader(
        self, data_loader: Any, device_placement: Any = None, **kwargs: Any
    ) -> Any:
        driver, chosen = self._driver, self._training_loader
        if not driver.run or driver.has_loader or not (chosen is None or chosen is data_loader):
            return super().prepare_data_loader(data_loader, device_placement, **kwargs)
        for name in ("split_batches", "use_stateful_dataloader"):
            if getattr(self, name):
                raise ElasticityConfigError(
                    f"{name}=True is not allowed with elasticity, which deals out the batches and "
                    "keeps the place in them itself. Turn it off."
                )
        ours, self._training_loader = driver.add_loader(data_loader), None
        self._accumulate(driver.run.plan.accumulation_steps)
        if ours is None or driver.cursor is None:
            return super().prepare_data_loader(data_loader, device_placement, **kwargs)
        is_placed = self.device_placement if device_placement is None else device_placement
        device = self.device if is_placed else None
        shard = loader.ElasticShard(
            ours, driver.cursor, device=device, _non_blocking=self.non_blocking
        )
        shard._is_accelerate_prepared = True
        return super().prepare_data_loader(shard)

    def _do_sync(self) -> None:
        if not self._window.enter_accumulate(self._driver.cursor):
            super()._do_sync()

    def backward(self, loss: Tensor | None, num_items: Any = None, **kwargs: Any) -> None:
        """With `num_items`, the loss is a mean over that many items. 0, or None, weighs nothing."""
        is_elastic = self._window.enter_backward(self._driver.cursor)
        steps, merge = getattr(self, _FLAG), self._config.gradient_merge
        kind: Any = "sum" if merge.enable and not merge.avg else "stock"
        counted = self._window.micro_batches if is_elastic or steps > 1 else 1
        self._driver.backward(
            loss / steps if loss is not None and steps > 1 else loss,
            num_items,
            self._driver.samples(),
            Reduction(kind, steps, counted or steps),
            lambda scaled: scaled.backward(**kwargs),
        )

    def _after_step(self) -> None:
        driver = self._driver
        self._window.end_step(driver.cursor)
        for tracker in self.trackers:
            if tracker.name == "wandb":  # whose steps must never go back, so ours joins the user's
                tracker.log(driver.metrics, commit=False)
            else:
                tracker.log(driver.metrics, step=driver.steps)

    def _inner(self, optimizers: Any = None) -> list[Optimizer]:
        if not isinstance(optimizers, list | tuple):
            optimizers = self._optimizers if optimizers is None else [optimizers]
        return [
            each.optimizer if isinstance(each, GuardedOptimizer) else each for each in optimizers
        ]

    def unscale_gradients(self, optimizer: Any = None) -> None:
        for inner in self._inner(optimizer) if self.sync_gradients else ():
            self._driver.transaction.unscale(inner)

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """Clips a step's true gradients. While they are being accumulated, it only measures."""
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if self.sync_gradients:
            return self._driver.clip(self._inner(), parameters, max_norm, norm_type)
        chosen, shards = self._driver.current(parameters), self._driver.transforms.shards
        return gradients.norm(chosen, float(norm_type), shards) / self.scaler.get_scale()

    def clip_grad_value_(self, parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
        chosen = self._driver.current(
            [parameters] if isinstance(parameters, Tensor) else parameters
        )
        if self.sync_gradients:
            self.unscale_gradients(self._driver.owners(self._inner(), chosen))
            gradients.clip_by_value(chosen, clip_value)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        cursor, found = self._driver.cursor, None
        active = self.gradient_state.active_dataloader
        if cursor and cursor.index is not None and loader.follows(active):
            found = loader.gather_ragged(input_data, cursor, self.device, use_gather_object)
        return super().gather_for_metrics(input_data, use_gather_object) if found is None else found

    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> Any:
        if self.num_processes > 1:
            raise ConfigError(
                "join_uneven_inputs cannot be used with lightning-rtx, since every rank must take "
                "part in every step. Leave even_batches on, or use elasticity."
            )
        return super().join_uneven_inputs(*args, **kwargs)

    def free_memory(self, *objects: Any) -> Any:
        self._start()
        return super().free_memory(*objects)

    def end_training(self) -> None:
        self._driver.close()
        super().end_training()
