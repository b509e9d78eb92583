"""A run's models, and all that is attached to them: transforms, masters or shards, and the ring."""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_rtx._comm import (
    Communicator,
    Hierarchy,
    Monitor,
    ProcessGroup,
    Residuals,
    RingEngine,
    SingleRank,
    Stopwatch,
    StoreBarrier,
    activity,
    check_link,
    close_at_exit,
    parameter_facts,
    timeout_for,
    wait_for_cards,
)
from lightning_rtx._comm.groups import end_abandoned_groups
from lightning_rtx._comm.timeouts import START_SECONDS
from lightning_rtx._compat.modules import outside_compiled_code
from lightning_rtx._config import RTXConfig, check, flatten
from lightning_rtx._errors import ConfigError, RingError, RTXError
from lightning_rtx._hooks import RunHook
from lightning_rtx._params import ParameterStore, ShardingLayout, ignored_by_ddp
from lightning_rtx._session.ddp import LazyDDP, ddp_arguments, shares_buffers
from lightning_rtx._session.grad_sync import DDPSync, GradSync, ShardedSync
from lightning_rtx._session.local_sync import LocalSync
from lightning_rtx._session.world import World
from lightning_rtx._step.rollback import BufferSnapshot
from lightning_rtx._transforms import Amp, ModelTransforms


def _check_local_steps(config: RTXConfig) -> None:
    check(config.local_steps)
    conflicts = {
        "ring.enable=False, since the ring carries its exchanges": not config.ring.enable,
        "sharding.enable, since each rank steps the whole model": config.sharding.enable,
        "tuning.enable, which times an exchange of all ranks at every step": config.tuning.enable,
    }
    for conflict in filter(conflicts.get, conflicts) if config.local_steps.enable else ():
        raise ConfigError(f"local_steps.enable cannot be used with {conflict}. Drop one of them.")


class Models:
    """For each model, in this order: `convert`, the move to the card, and `distribute`.

    Where sharding takes DDP's place, `distribute` also makes the move. Optimizers come at any time.
    Models and optimizers are held weakly, so that deleting one frees its memory.
    """

    def __init__(
        self,
        config: RTXConfig,
        amp: Amp,
        world: World,
        residuals: Residuals,
        ring: RingEngine | None = None,
    ) -> None:
        check(config.tuning)
        if config.tuning.enable and not config.ring.enable:
            raise ConfigError("tuning times the ring's settings, so it needs ring.enable.")
        _check_local_steps(config)
        self.config, self.amp, self.world = config, amp, world
        self.transforms = ModelTransforms(config, amp)
        self.store = ParameterStore(
            config, self.layout, world.comm(), level=amp.level, steps_in_fp32=amp.steps_in_fp32
        )
        self.buffers = BufferSnapshot()
        self.stopwatch = Stopwatch(world.device)
        """It times this rank's forward and backward passes, where ranks do not wait in them."""
        self.ddp_sync = DDPSync(self.stopwatch)
        self.sync: GradSync = self.ddp_sync
        self.ring = ring
        """It is made when first needed. With `ring.enable` off, only sharding needs it."""
        self.worker_ring: RingEngine | None = None
        """Under local steps, the ring in which this rank's gradients are averaged."""
        self.group: ProcessGroup | None = None
        """The ranks that average gradients and agree on steps, if those are not all."""
        self.monitor: Monitor | None = None
        """It is made with the first model, if there are other ranks."""
        self.barrier = StoreBarrier()
        """Until `allow_lone_saves`, it takes for granted that all ranks come to each save."""
        self._allows_lone_saves = False
        self._residuals = residuals
        self._models: list[weakref.ref[nn.Module]] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._attached = 0
        self._hooks = ExitStack()
        if ring is not None:
            ring.residuals = residuals

    def __iter__(self) -> Iterator[nn.Module]:
        return (model for each in self._models if (model := each()) is not None)

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for each in self._optimizers if (optimizer := each()) is not None]

    @property
    def has_been_used(self) -> bool:
        """Whether a model was ever converted. It does not depend on when garbage is collected."""
        return bool(self._models)

    @property
    def layout(self) -> ShardingLayout:
        return ShardingLayout.of(self.config, self.world.size or 1, self.world.machine_size)

    @property
    def comm(self) -> Communicator:
        """The ranks that agree on each step."""
        if self.ring is not None:
            return self.ring.comm
        return self.world.comm(self.group, timeout_for(self.config.ring, self.group))

    @property
    def local_parameters(self) -> set[int]:
        """The ids of those that the user has told DDP to leave to each rank."""
        return self.ddp_sync.local_parameters

    @property
    def maps_checkpoints(self) -> bool:
        """Whether to load by mmap. Windows could not replace such a file at the next save."""
        return self.store.moves_state and sys.platform != "win32"

    def parameters(self) -> Iterator[Tensor]:
        return (parameter for model in self for parameter in model.parameters())

    def name_of(self, parameter: Tensor) -> str | None:
        named = (pair for model in self for pair in model.named_parameters())
        return next((name for name, each in named if each is parameter), None)

    def check_same_on_all_ranks(self, model: nn.Module, **facts: object) -> None:
        """Call this before DDP's own comparison, which leaves some ranks waiting."""
        timeout = timeout_for(self.config.ring)
        comm = self.world.comm(timeout=max(timeout, START_SECONDS))
        if comm.size > 1:
            check_link(self.world.device)
        facts = flatten(self.config) | {"precision": self.amp.precision} | facts
        comm.require_same(facts | parameter_facts(model), self.world.device)
        if comm.size > 1 and self.monitor is None:
            self.monitor = Monitor(self.world.comm(timeout=timeout), self.world.device)
            weakref.finalize(self, self.monitor.close, lingers=False).atexit = False

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """The context for a framework's own collective, whose failure then names its cause."""
        with self.stopwatch.paused(), self.monitor.explaining() if self.monitor else nullcontext():
            yield

    @contextmanager
    def collective(self) -> Iterator[None]:
        """As `explaining`, for a call that all ranks make, and that may follow an evaluation."""
        self.sync.end_evaluation(only_if_begun=True)
        with self.explaining():
            yield

    def synchronize(self, *, is_joint: bool = False, may_defer: bool = False) -> None:
        """See `GradSync.synchronize`."""
        with self.explaining():
            self.sync.synchronize(is_joint=is_joint, may_defer=may_defer)

    def close_monitor(self, error: BaseException | None = None) -> None:
        monitor, self.monitor, self._allows_lone_saves = self.monitor, None, False
        if monitor:
            monitor.close(error)

    def convert(self, model: nn.Module, others: Sequence[nn.Module] = ()) -> None:
        """Apply amp, recompute and qat. `others` are models of the run that are still to come."""
        if model not in self:
            others = [other for other in (*self, *others) if other is not model]
            self._models.append(weakref.ref(model))
            self.store.materialise(model)
            self.store.add_model(model, self.transforms.apply(model, others))
            self.buffers.watch(model)

    def broadcast(self, model: nn.Module) -> None:
        """Give all ranks the first one's weights, where DDP will do that only later."""
        comm = self.world.comm()
        for tensor in (*model.parameters(), *model.buffers()):
            comm.take_first(tensor)

    def distribute(
        self,
        model: nn.Module,
        ddp_kwargs: Mapping[str, Any],
        wrap: Callable[[dict[str, Any]], nn.Module],
    ) -> None:
        """Join a converted model to the other ranks.

        Unless sharding takes DDP's place, `wrap` gets DDP's keywords. It returns the DDP that it
        has made, or the model if the front end makes none.
        """
        config, layout = self.config, self.layout
        is_hierarchical = layout.local_size < (self.world.size or 1)
        if (layout.stage or is_hierarchical) and ddp_kwargs.get("process_group") is not None:
            raise ConfigError("sharding spans all ranks, so DDP cannot be given a process_group.")
        # Without DDP, buckets always fill in the order of backward.
        given = {**ddp_kwargs, "find_unused_parameters": None} if layout.stage > 1 else ddp_kwargs
        keywords = ddp_arguments(config, given, model, self.world.device, self.world.size or 1)
        # A front end may make DDP on a stream of its own, and order nothing against that.
        wait_for_cards()
        wrapper = model if layout.stage > 1 else wrap(keywords)
        wait_for_cards()
        if isinstance(wrapper, DistributedDataParallel):
            if wrapper.process_group is not Communicator.of().group:
                self.group = wrapper.process_group
            if config.local_steps.enable and self.comm.size > 1:
                self.allow_lone_saves()
                self.begin_local_steps(self.barrier, self.world.device)
            self.watch(wrapper)
            self.stopwatch.is_on = True
            if config.ring.enable:
                streams = config.sharding.grad_comm_stream_num
                hierarchy = Hierarchy(layout.local_size, streams) if is_hierarchical else None
                self.open_ring().attach(wrapper, hierarchy, self._attached, within=self.worker_ring)
                self.open_ring().on_last_bucket = self.stopwatch.stop
                self._attached += 1
        engine = self.open_ring() if layout.stage else None
        self.store.layout = layout  # which tuning may have changed
        self.store.distribute(
            model,
            self.comm,
            engine,
            self.world.device,
            monitor=self.monitor,
            buckets_mb=keywords.get("bucket_cap_mb_list") or [keywords.get("bucket_cap_mb") or 25],
            shares_buffers=shares_buffers(ddp_kwargs),
        )
        if self.store.sharded is not None:
            self.local_parameters.update(map(id, ignored_by_ddp(model)))
            self.sync = ShardedSync(self.store.sharded, self.local_parameters)

    def begin_local_steps(self, barrier: StoreBarrier, device: torch.device) -> None:
        """All ranks call this together, before the first model is watched."""
        if self.worker_ring is None:
            sync = LocalSync(
                self.config.local_steps,
                self.open_ring(),
                self.store.masters,
                barrier,
                self.stopwatch,
                device,
            )
            self.sync = self.ddp_sync = sync
            self.worker_ring = sync.workers.inner

    def watch(self, wrapper: Any) -> None:
        """Follow the calls of `wrapper`, in which the forward passes of a model start."""
        # Hooks hold this object weakly, or a deleted model's memory would wait for the collector.
        reference = weakref.ref(self)
        is_ddp = isinstance(wrapper, DistributedDataParallel) and not isinstance(wrapper, LazyDDP)

        def before(module: Any, _: object) -> None:
            activity.begin_forward(trains=torch.is_grad_enabled())
            if (models := reference()) is not None and torch.is_grad_enabled():
                if module.training:
                    models.buffers.remember()
                if is_ddp:
                    models.ddp_sync.before_call(module)

        def after(module: Any, *_: object) -> None:
            if (models := reference()) is not None:
                models.ddp_sync.after_call(module)

        def after_failure(*_: object) -> None:
            if (models := reference()) is not None and models.monitor:
                models.monitor.annotate(sys.exc_info()[1])

        if is_ddp or self.buffers or self.layout.stage:
            hook = RunHook(outside_compiled_code(before))
            self._hooks.enter_context(wrapper.register_forward_pre_hook(hook))
        if is_ddp:
            self.ddp_sync.watch(wrapper)
            hook = RunHook(outside_compiled_code(after))
            self._hooks.enter_context(wrapper.register_forward_hook(hook))
            hook = RunHook(outside_compiled_code(after_failure))
            self._hooks.enter_context(wrapper.register_forward_hook(hook, always_call=True))

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            self._optimizers.append(weakref.ref(optimizer))
            self.store.add_optimizer(optimizer)

    def open_ring(self) -> RingEngine:
        """All ranks make the first call together."""
        if self.ring is None:
            ring, sharding = self.config.ring.model_copy(), self.config.sharding
            ring.bucket_mb = None
            if sharding.enable and sharding.stage == 1:  # whose transfers are the ring's own
                ring.streams = max(ring.streams, sharding.grad_comm_stream_num)
            group = SingleRank() if self.world.size == 1 else self.group
            if group is None:
                end_abandoned_groups(self.world.device)
            self.ring = RingEngine(group, ring, self.world.machine_size)
            self.ring.residuals = self._residuals
            close_at_exit(self.ring)
        return self.ring

    def drop_ring(self) -> None:
        """Close a ring whose settings have changed, before any model was attached to it."""
        self.close_ring()
        self.ring = None

    def close_ring(self, error: BaseException | None = None) -> None:
        if self.ring is not None:
            self.ring.close(error)

    def allow_lone_saves(self) -> None:
        """Prepare for a script that saves on some ranks only. Call it after `prepare_model`."""
        if not self._allows_lone_saves:
            self._allows_lone_saves, self.barrier = True, StoreBarrier(self.monitor)

    def check_all_ranks_save(self) -> None:
        """Raise within seconds where gathering the shards would wait for ever."""
        if self.layout.stage and (absent := self._absent_rank()):
            if (
                self.monitor
                and self.monitor.finds_failure()
                and (why := self.monitor.explain(None))
            ):
                raise RingError(why)
            raise RTXError(
                "With sharding, each rank holds a part of the state, so all must save together. "
                f"{absent} has not made the same call. Move the call out of `if "
                "accelerator.is_main_process`: only the main process writes the shared files."
            )

    def _absent_rank(self) -> str | None:
        if not self._allows_lone_saves:
            return None if self.monitor is None or self.store.have_all_come() else "Another rank"
        self.barrier.check_none_lost(meeting := self.barrier.meet(""))
        return f"Rank {meeting.missing[0]}" if meeting.missing else None

    def warn_of_no_optimizer(self) -> None:
        if self.store.moves_state and not self._optimizers:
            warnings.warn(
                "Sharding and offload act on a prepared optimizer, and none has been prepared. "
                "Any other keeps all of its state on each card, and steps slowly on sharded rows.",
                stacklevel=1,
            )

    def release(self, *, orderly: bool) -> None:
        """Remove our hooks, and make the models whole unless the ranks are out of step.

        The masters stay, for a checkpoint.
        """
        self.sync = self.ddp_sync
        self.buffers.clear()
        self.ddp_sync.close()
        self.store.close(orderly=orderly)
        self.transforms.close()
        self._hooks.close()
