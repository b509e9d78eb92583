"""The `Accelerator`, which turns its own methods into calls on a `Session`."""

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import (
    DDPCommunicationHookType,
    DistributedDataParallelKwargs,
    InitProcessGroupKwargs,
    send_to_device,
    str_to_bool,
)
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_rtx._checkpoint import recover_journalled
from lightning_rtx._compat import accelerate as private
from lightning_rtx._compat.old_pickles import upgraded
from lightning_rtx._config import ConfigSource, RTXConfig, accumulation_for, resolve_config
from lightning_rtx._errors import ConfigError, ElasticityConfigError
from lightning_rtx._frontends.accelerate import loader
from lightning_rtx._frontends.accelerate.checkpoints import Checkpoints
from lightning_rtx._frontends.accelerate.optimizer import GuardedOptimizer, SchedulerStart
from lightning_rtx._frontends.grad_scaler import absorbs_assigned_scaler
from lightning_rtx._frontends.loss_scaler import scaler_of
from lightning_rtx._frontends.precision import Given, check_precision, configure, like_stock
from lightning_rtx._frontends.ring import Ring, ring_of
from lightning_rtx._session import (
    Amp,
    BatchPlan,
    ElasticData,
    MicroBatch,
    RunState,
    Session,
    World,
    check_link,
    check_no_other_hook,
    check_static_graph,
    elastic_data,
    has_other_ranks,
    prepare_environment,
    shelter_spawned_workers,
    starting_group,
    usable_backend,
)

FLAG = "gradient_accumulation_steps"
_PRECISIONS = {"no": "32-true", "fp16": "16-mixed", "bf16": "bf16-mixed"}
_OTHER_ENGINES = {  # the variable that `accelerate launch` sets, and the arguments
    "DeepSpeed": ("ACCELERATE_USE_DEEPSPEED", "deepspeed_plugin", "deepspeed_plugins"),
    "FSDP": ("ACCELERATE_USE_FSDP", "fsdp_plugin"),
    "Megatron-LM": ("ACCELERATE_USE_MEGATRON_LM", "megatron_lm_plugin"),
    "A parallelism config": (
        "ACCELERATE_USE_PARALLELISM_CONFIG",
        "parallelism_config",
        "torch_tp_plugin",
    ),
}


def _with_keywords(handler: Any, keywords: Mapping[str, Any]) -> Any:
    """Copy a handler, and give it these keywords of DDP, even those for which it has no field."""
    extra = [(name, Any, None) for name in keywords if name not in vars(handler)]
    kind = dataclasses.make_dataclass(type(handler).__name__, extra, bases=(type(handler),))
    return kind(**vars(handler) | dict(keywords))


def _with_usable_backend(handlers: list[Any]) -> list[Any]:
    return [
        dataclasses.replace(each, backend=usable_backend(each.backend or "nccl"))
        if isinstance(each, InitProcessGroupKwargs) and torch.cuda.is_available()
        else each
        for each in handlers
    ]


class RTXAccelerator(Checkpoints):
    """An `Accelerator` with the ring, guarded steps and elasticity.

    Args:
        rtx: An `RTXConfig`, a mapping or a path. With none, the file named by
            `LIGHTNING_RTX_CONFIG` is read, else the defaults apply.
        **accelerator_kwargs: Any argument of `Accelerator`.
    """

    __module__ = "lightning_rtx.accelerate"
    ddp_handler: Any
    _seed: int | None = None
    """The seed of the elastic order, where neither the loader nor `data_seed` gives one."""

    def __init__(self, rtx: ConfigSource = None, **accelerator_kwargs: Any) -> None:
        config = resolve_config(rtx)
        check_no_other_engine(accelerator_kwargs)
        had_group = has_other_ranks()
        handlers = list(accelerator_kwargs.pop("kwargs_handlers", None) or ())
        with contextlib.ExitStack() as stack:
            if not any(isinstance(handler, InitProcessGroupKwargs) for handler in handlers):
                timeout = stack.enter_context(starting_group(config.ring))
                handlers.append(InitProcessGroupKwargs(timeout=timeout))
            super().__init__(kwargs_handlers=_with_usable_backend(handlers), **accelerator_kwargs)
        self._take_over(config, had_group=had_group, given=accelerator_kwargs)

    def _take_over(self, config: RTXConfig, *, had_group: bool, given: Mapping[str, Any]) -> None:
        """Add ours to an accelerator that the stock class has initialised with these arguments."""
        self.config = config
        """After tuning, it holds the winner."""
        if self._writes:
            recover_journalled()
        prepare_environment()
        if not had_group:  # otherwise, not all ranks need be here
            check_link(self.device)
        if self.ddp_handler and self.ddp_handler.comm_hook != DDPCommunicationHookType.NO:
            check_no_other_hook(config, comm_hook=self.ddp_handler.comm_hook)

        state, size = RunState(), self.num_processes
        amp = self._set_precision(state)
        world = World(size, int(os.getenv("LOCAL_WORLD_SIZE") or 0) or None, self.device)
        self._session = Session(
            config,
            amp,
            world,
            state,
            self._plan_batches(world),
            infer_batch_end=True,
            on_batch_end=self._after_step,
            print_banner=True,
        )
        self.scaler = scaler_of(state)
        self.scaler._session = self._session
        self._ring: Ring | None = None
        self._coming: list[nn.Module] = []
        """The models of the call of `prepare` that is under way."""
        self._evaluated: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._copied_plan: BatchPlan | None = None
        self._forget_prepared()
        self._set_accumulation(accumulation_for(getattr(self, FLAG), FLAG, config.gradient_merge))
        self._own_accumulation = self._accumulation_among(given)
        if data := self._session.data:
            self._set_accumulation(data.plan.accumulation_steps)

    def _accumulation_among(self, given: Mapping[str, Any]) -> int | None:
        """Return the accumulation if the script or its launcher has named one."""
        is_named = FLAG in given or given.get("gradient_accumulation_plugin")
        return getattr(self, FLAG) if is_named or getattr(self, FLAG) != 1 else None

    def _set_precision(self, state: RunState) -> Amp:
        flag: str = _PRECISIONS.get(self.mixed_precision) or self.mixed_precision
        check_precision(flag)
        given = Given("GradScalerKwargs")
        if self.scaler_handler is not None:
            given = like_stock(given.to, self.scaler_handler.to_kwargs())
        amp = configure(state, flag, self.config.amp, given)
        theirs = next(theirs for theirs, ours in _PRECISIONS.items() if ours == amp.precision)
        private.mixed_precision.set(self.state, theirs)
        # Accelerate leaves it off for fp16 on CPU. With a guard, the guard alone turns autocast on.
        self.native_amp = amp.dtype is not None and not amp.is_guarded
        return amp

    def _plan_batches(self, world: World) -> ElasticData | None:
        if not self.config.elasticity.enabled:
            return None
        data_seed = self.dataloader_config.data_seed
        return elastic_data(self.config, world, seed=self._seed, data_seed=data_seed)

    def _forget_prepared(self) -> None:
        self._scheduler_starts, self._has_loaded = [], False
        self._training_loader: object = None
        self._stream_loader = None
        self._window = loader.Window()

    def _set_accumulation(self, steps: int) -> None:
        check_static_graph(self.ddp_handler and self.ddp_handler.static_graph, steps)
        setattr(self, FLAG, steps)

    def __setattr__(self, name: str, value: Any) -> None:
        if not absorbs_assigned_scaler(self, name, value):
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # A `WeakSet` cannot be pickled, and the copy of a session has no data.
        return vars(self) | {"_evaluated": set(), "_copied_plan": self.plan, "_ring": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(upgraded(state))

    @property
    def ring(self) -> Ring | None:
        """None with `ring.enable` off. All ranks make it together, at the latest in `prepare`."""
        if self.config.ring.enable:
            self._session.open_ring()
        self._ring = ring_of(self._session, self._ring)
        return self._ring

    @property
    def plan(self) -> BatchPlan | None:
        """With elasticity, the plan. It is final once the training loader is prepared."""
        return self._session.data.plan if self._session.data else self._copied_plan

    @property
    def should_stop(self) -> bool:
        """Whether any rank has got SIGTERM. It turns true on all ranks at the end of one step.

        The signal is caught from the first time that this is read.
        """
        return self._session.should_stop()

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        """With elasticity, the training loader is the first. In one call, the first shuffled."""
        found, data = [item for item in args if isinstance(item, DataLoader)], self._session.data
        if found and data and not data.has_loader:
            self._training_loader = data.training_loader_among(found)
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
            private.models.set(self, [each for each in private.models(self) if each is not model])
            private.is_prepared.remove(model)
            self.unwrap_model(model, keep_fp32_wrapper=False)
        is_prepared = private.is_prepared(model, False)
        if evaluation_mode and not is_prepared:
            self._evaluated.add(model)
            self._session.offload_frozen(model)
        if evaluation_mode or is_prepared:
            return super().prepare_model(model, device_placement, evaluation_mode)
        self._session.convert_model(model, self._coming)
        self._session.cast_calls(model)
        handler = self.ddp_handler or DistributedDataParallelKwargs()
        if self._session.needs_lazy_ddp:
            return self._prepare_lazily(model, device_placement, handler)
        return self._prepare_with_ddp(model, device_placement, handler)

    def _prepare_with_ddp(self, model: nn.Module, device_placement: Any, handler: Any) -> Any:
        made, given = [], self.ddp_handler

        def wrap(keywords: dict[str, Any]) -> nn.Module:
            self.ddp_handler = _with_keywords(handler, keywords)
            try:
                made.append(Checkpoints.prepare_model(self, model, device_placement))
            finally:
                self.ddp_handler = given
            return private.uncompiled(made[0], made[0])

        self._session.prepare_model(model, handler.to_kwargs(), wrap, **{FLAG: getattr(self, FLAG)})
        return made[0]

    def _prepare_lazily(self, model: nn.Module, device_placement: Any, handler: Any) -> Any:
        is_placed = device_placement if self.config.tuning.enable else False
        called = super().prepare_model(model, is_placed, evaluation_mode=True)  # without DDP
        private.is_prepared.remove(model)  # as with DDP, only its wrapper is
        steps, folder = partial(getattr, self, FLAG), Path(self.project_dir or ".")
        wrapper = self._session.prepare_lazily(
            model, called, handler.to_kwargs(), _call_copy, steps, folder, **{FLAG: steps()}
        )
        private.is_prepared.set(wrapper, True)
        return wrapper

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if not private.is_prepared(optimizer, False):
            placement = self.device_placement if device_placement is None else device_placement
            optimizer = GuardedOptimizer(optimizer, placement, self._session)
            private.is_prepared.set(optimizer, True)
        self._session.prepare_optimizer(optimizer.optimizer)
        return super().prepare_optimizer(optimizer)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if prepared is not scheduler and self._session.data:
            start = SchedulerStart(prepared)
            self._scheduler_starts.append(start)
            if self.num_processes > 1:
                start.warn_of_pace(self.num_processes)
        return prepared

    def prepare_data_loader(
        self, data_loader: Any, device_placement: Any = None, **kwargs: Any
    ) -> Any:
        shelter_spawned_workers(data_loader)
        data, chosen = self._session.data, self._training_loader
        if not data or data.has_loader or not (chosen is None or chosen is data_loader):
            return super().prepare_data_loader(data_loader, device_placement, **kwargs)
        for name in ("split_batches", "use_stateful_dataloader"):
            is_for_stream = name != "split_batches" and data.is_stream(data_loader)
            if getattr(self, name) and not is_for_stream:
                raise ElasticityConfigError(
                    f"{name}=True is not allowed with elasticity, which deals out the batches and "
                    "keeps the place in them itself. Turn it off."
                )
        ours, self._training_loader = self._session.prepare_loader(data_loader), None
        if self._own_accumulation is not None:
            data.check_scripts_own(FLAG, self._own_accumulation)
        self._set_accumulation(data.plan.accumulation_steps)
        cursor = self._session.cursor
        if ours is None or cursor is None:
            prepared = super().prepare_data_loader(data_loader, device_placement, **kwargs)
            self._stream_loader = prepared if loader.wrap_accepted(prepared, data) else None
            return prepared
        is_placed = self.device_placement if device_placement is None else device_placement
        shard = loader.ElasticShard(ours, cursor, device=self.device if is_placed else None)
        private.non_blocking.set(shard, self.non_blocking)
        private.is_prepared.set(shard, True)
        return super().prepare_data_loader(shard)

    @contextlib.contextmanager
    def autocast(self, autocast_handler: Any = None) -> Iterator[None]:
        stock = super().autocast(autocast_handler)
        with self._session.autocast(stock, self.device.type):
            yield

    @private.do_sync.override
    def _decide_on_sync(self) -> None:
        if self._session.data:
            self._session.data.allow_more_micro_batches()
        if not self._window.enter_accumulate(self._session.cursor):
            private.do_sync(super())()

    def backward(self, loss: Tensor | None, num_items: Any = None, **kwargs: Any) -> None:
        """With `num_items`, the loss is a mean over that many items. 0, or None, weighs nothing."""
        self._session.backward(loss, self._micro_batch(num_items), lambda x: x.backward(**kwargs))

    def retry_on_oom(self, train: Callable[[Any], Any], batch: Any) -> Any:
        """Call `train(batch)`, which runs forward and backward, and return its result detached.

        With `elasticity.recover_oom`, a rank that runs out of memory calls it on smaller parts of
        the batch, and the step's earlier calls are made again. So it must do nothing else.
        """
        place = partial(send_to_device, device=self.device)
        with self._window.holding(self._session.cursor):
            return self._session.retry_on_oom(train, batch, place, self.sync_gradients)

    def _micro_batch(self, num_items: Any) -> MicroBatch:
        is_elastic = self._window.enter_backward(self._session.cursor)
        steps, merge = getattr(self, FLAG), self.config.gradient_merge
        counted = self._window.micro_batches if is_elastic or steps > 1 else 1
        window = counted if self._session.data else steps  # in stock, a short one weighs less
        return self._session.micro_batch(
            num_items,
            accumulation=steps,
            window=window or steps,
            reduction="sum" if merge.enable and not merge.avg else "mean",
            closes_step=self.sync_gradients,
        )

    def _after_step(self) -> None:
        session, self._finished_epoch = self._session, None
        self._window.end_step(self._session.cursor)
        for tracker in self.trackers:
            if tracker.name == "wandb":  # whose steps must never go back, so ours joins the user's
                tracker.log(session.metrics, commit=False)
            else:
                tracker.log(session.metrics, step=session.state.steps)

    def _inner(self, optimizers: Any = None) -> list[Optimizer]:
        if not isinstance(optimizers, list | tuple):
            optimizers = private.optimizers(self) if optimizers is None else [optimizers]
        return [
            each.optimizer if isinstance(each, GuardedOptimizer) else each for each in optimizers
        ]

    def unscale_gradients(self, optimizer: Any = None) -> None:
        if self.sync_gradients:
            for inner in self._inner(optimizer):
                self._session.unscale(inner)

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """With weights, fp16 or stages 2 and 3, a partial sum of gradients is only measured."""
        return self._clip(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
        self._clip(parameters, clip_value, "value")

    def _clip(self, parameters: Tensor | Iterable[Tensor], limit: float, norm_type: Any) -> Any:
        chosen = [parameters] if isinstance(parameters, Tensor) else parameters
        if self.sync_gradients:
            return self._session.clip(self._inner(), limit, norm_type, chosen)
        return self._session.clip_partial_sums(chosen, limit, norm_type)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        found = self._gather_ragged(input_data, as_objects=use_gather_object)
        return super().gather_for_metrics(input_data, use_gather_object) if found is None else found

    def _gather_ragged(self, data: Any, **how: bool) -> Any | None:
        cursor, active = self._session.cursor, self.gradient_state.active_dataloader
        if not (cursor and cursor.index is not None and loader.is_elastic(active)):
            return None
        with self._session.collective():
            return loader.gather_ragged(data, cursor, self.device, **how)

    def synchronize_workers(self) -> None:
        """Under local steps, complete an exchange, so that all ranks hold one model.

        All ranks call this together. Without local steps it does nothing.
        """
        self._session.synchronize_workers()

    def wait_for_everyone(self) -> None:
        """Scripts call it before they save on the main process."""
        self._session.synchronize_workers(may_defer=True)
        with self._session.collective(is_barrier=True):
            super().wait_for_everyone()

    def gather(self, tensor: Any) -> Any:
        """With shares, the ranks' tensors may differ in length during training."""
        found = None
        if self.config.elasticity.shares:
            found = self._gather_ragged(tensor, keeps_fillers=True)
        with self._session.collective():
            return super().gather(tensor) if found is None else found

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        with self._session.collective():
            return super().reduce(*args, **kwargs)

    def free_memory(self, *objects: Any) -> Any:
        session = self._session
        session.synchronize_workers("unknown")
        session.restart(session.amp, session.world, self._plan_batches(session.world))
        self._forget_prepared()
        return super().free_memory(*objects)

    def end_training(self) -> None:
        self._session.close()
        super().end_training()


def check_no_other_engine(arguments: Mapping[str, Any]) -> None:
    for name, (variable, *keywords) in _OTHER_ENGINES.items():
        sources = [keyword for keyword in keywords if arguments.get(keyword)]
        if str_to_bool(os.getenv(variable) or "0"):
            sources.append(f"Accelerate's config ({variable})")
        if sources:
            raise ConfigError(
                f"{name} is set up by {sources[0]}, and cannot be used with lightning-rtx, which "
                "builds on DDP. Turn it off, or use the stock Accelerator."
            )


def _call_copy(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the tuner's copy of a model. Accelerate's autocast may be bound to the original."""
    if forward := private.original_forward.remove(model):
        model.forward = forward
    return model(*args, **kwargs)
