"""A run's models, and all that is attached to them: transforms, masters or shards, and the ring."""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_rtx._comm import (
    Communicator,
    Hierarchy,
    Residuals,
    RingEngine,
    SingleRank,
    Stopwatch,
    activity,
    attach_ring,
    check_link,
    parameter_facts,
    timeout_for,
    wait_for_cards,
)
from lightning_rtx._comm.activity import FORWARD
from lightning_rtx._comm.groups import end_abandoned_groups
from lightning_rtx._comm.timeouts import START_SECONDS
from lightning_rtx._compat.ddp import will_broadcast_buffers
from lightning_rtx._compat.hooks import RunHook
from lightning_rtx._compat.modules import outside_compiled_code
from lightning_rtx._config import RTXConfig, check, flatten
from lightning_rtx._errors import ConfigError
from lightning_rtx._health import Health, close_at_exit
from lightning_rtx._local_steps import LocalSteps, check_local_steps
from lightning_rtx._params import (
    FrozenWeights,
    ParameterStore,
    ShardingLayout,
    ignored_by_ddp,
    left_out,
)
from lightning_rtx._report import samples_of_call
from lightning_rtx._session.ddp import LazyDDP, ddp_arguments, shares_buffers
from lightning_rtx._session.grad_sync import DDPSync, GradSync, ShardedSync
from lightning_rtx._session.world import World
from lightning_rtx._step.rollback import BufferSnapshot
from lightning_rtx._transforms import Amp, ModelTransforms

Wrap = Callable[[dict[str, Any]], nn.Module]
"""Takes DDP's keywords. Returns the DDP that it has made, or the model if it makes none."""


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
        check_local_steps(config)
        self.config, self.amp, self.world = config, amp, world
        self.health = Health()
        """It is started with the first model, if there are other ranks."""
        weakref.finalize(self, self.health.close, lingers=False).atexit = False
        self.transforms = ModelTransforms(config, amp)
        self.store = ParameterStore(
            config,
            self.layout,
            world.comm(),
            self.health,
            level=amp.level,
            steps_in_fp32=amp.steps_in_fp32,
        )
        self.frozen = self._frozen_weights()
        self.buffers = BufferSnapshot(self.frozen if config.offload.frozen else None)
        self.stopwatch = Stopwatch(world.device)
        """It times this rank's forward and backward passes, where ranks do not wait in them."""
        self.ddp_sync = DDPSync(self.stopwatch)
        self.sync: GradSync = self.ddp_sync
        self.ring = ring
        """It is made when first needed. With `ring.enable` off, only sharding needs it."""
        self.local_steps: LocalSteps | None = None
        self.before_forward: Callable[[object], None] = lambda _: None
        """It is called with the samples of each hooked forward that has gradients on."""
        self.local_parameters: set[int] = set()
        """The ids of those that the user has told DDP to leave to each rank."""
        self._group = world.group
        self._comm: Communicator | None = None
        self._residuals = residuals
        self._models: list[weakref.ref[nn.Module]] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._attached = 0
        self._hooks = ExitStack()
        if ring is not None:
            ring.residuals = residuals

    def _frozen_weights(self) -> FrozenWeights | None:
        config, stage, world = self.config, self.layout.stage, self.world
        check(config.offload)
        if not (config.offload.frozen or (stage == 3 and not config.tuning.enable)):
            return None
        return FrozenWeights(config, stage, world.comm(), world.device)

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
        return ShardingLayout.of(self.config, self.world.size or 1, self.world.machine_size or 1)

    @property
    def comm(self) -> Communicator:
        """The ranks that agree on each step."""
        if self.ring is not None:
            return self.ring.comm
        comm = self.world.comm(self._group, timeout_for(self.config.ring, self._group))
        if comm.size == 1:
            return comm
        # The group may be another by now. While it is not, its communicator keeps one thread.
        known = self._comm
        if known is None or known.group is not comm.group or known.timeout != comm.timeout:
            self._comm, comm.keeps_helper = comm, self.ring is None
        assert self._comm is not None
        return self._comm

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
        facts["report.path"] = self.config.report.is_on  # which only the first rank writes to
        comm.require_same(facts | parameter_facts(model), self.world.device)
        self.health.start(self.world.comm(timeout=timeout), self.world.device)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Enter this around code that may call a framework's collective, to name a lost rank."""
        with self.stopwatch.paused(), self.health.explaining():
            yield

    def synchronize_workers(self, *, is_joint: bool = False, may_defer: bool = False) -> None:
        """See `LocalSteps.synchronize`. With `may_defer`, a forward's backward comes first."""
        if self.local_steps is not None:
            is_due = may_defer and self.ddp_sync.has_pending_forward
            with self.explaining():
                self.local_steps.synchronize(is_joint=is_joint, is_backward_due=is_due)

    def calling(self, model: nn.Module) -> AbstractContextManager[None]:
        """Return the context for a method of the model other than its `forward`."""
        return self.store.sharded.calling(model) if self.store.sharded else nullcontext()

    def convert(self, model: nn.Module, others: Sequence[nn.Module] = ()) -> None:
        """Apply amp, recompute and qat. `others` are models of the run that are still to come."""
        if model not in self:
            others = [other for other in (*self, *others) if other is not model]
            self._models.append(weakref.ref(model))
            self.store.materialise(model)
            if self.frozen is not None:
                self.frozen.restore_trained(model)
            self.store.add_model(model, self.transforms.apply(model, others))
            if self.frozen is not None:
                self.frozen.place(model)
            self.buffers.add_module(model)

    def broadcast(self, model: nn.Module) -> None:
        """Give all ranks the first one's weights, where DDP will do that only later."""
        comm = self.world.comm()
        for tensor in (*model.parameters(), *model.buffers()):
            comm.take_first(tensor)

    def distribute(self, model: nn.Module, ddp_kwargs: Mapping[str, Any], wrap: Wrap) -> None:
        """Join a converted model to the other ranks. In stages 2 and 3, `wrap` is not called."""
        config, layout = self.config, self.layout
        is_hierarchical = layout.local_size < (self.world.size or 1)
        if (layout.stage or is_hierarchical) and ddp_kwargs.get("process_group") is not None:
            raise ConfigError("sharding spans all ranks, so DDP cannot be given a process_group.")
        # Without DDP, buckets always fill in the order of backward.
        given = {**ddp_kwargs, "find_unused_parameters": None} if layout.stage > 1 else ddp_kwargs
        keywords = ddp_arguments(config, given, model, self.world.device, self.world.size or 1)
        frozen = self._join_frozen(model, ddp_kwargs)
        # A front end may make DDP on a stream of its own, and order nothing against that.
        wait_for_cards()
        with left_out(model, frozen) as names:
            wrapper = model if layout.stage > 1 else wrap(keywords)
        wait_for_cards()
        if isinstance(wrapper, DistributedDataParallel):
            wrapper.parameters_to_ignore -= names  # they are averaged if they are unfrozen later
            self._add_ddp(wrapper, is_hierarchical=is_hierarchical)
        engine = self.open_ring() if layout.stage else None
        self.store.layout = layout  # which tuning may have changed
        buckets_mb = keywords.get("bucket_cap_mb_list") or [keywords.get("bucket_cap_mb") or 25]
        with left_out(model, frozen):
            self.store.distribute(
                model,
                self.comm,
                engine,
                self.world.device,
                buckets_mb=buckets_mb,
                shares_buffers=shares_buffers(ddp_kwargs),
                frozen=frozen,
            )
        if self.frozen is not None:  # Accelerate's move to "cpu:0" has made copies
            self.frozen.place(model)
        if self.store.sharded is not None:
            self.local_parameters.update(map(id, ignored_by_ddp(model)))
            self.sync = ShardedSync(self.store.sharded)

    def _join_frozen(self, model: nn.Module, ddp_kwargs: Mapping[str, Any]) -> list[Tensor]:
        if self.frozen is None:
            return []
        timeout = max(timeout_for(self.config.ring), START_SECONDS)
        return self.frozen.join(model, self.world.comm(ddp_kwargs.get("process_group"), timeout))

    def _add_ddp(self, wrapper: DistributedDataParallel, *, is_hierarchical: bool) -> None:
        config = self.config
        if wrapper.process_group is not Communicator.of().group:
            self._group = wrapper.process_group
        if config.local_steps.enable and self.comm.size > 1:
            self.begin_local_steps(self.world.device)
        self.hook_forward(wrapper)
        self.stopwatch.is_on = True
        if not config.ring.enable:
            return
        streams, ring = config.sharding.grad_comm_stream_num, self.open_ring()
        hierarchy = Hierarchy(self.layout.local_size, streams) if is_hierarchical else None
        within = self.local_steps.workers.inner if self.local_steps else None
        attach_ring(ring, wrapper, hierarchy, self._attached, within)
        ring.on_last_bucket = self.stopwatch.stop
        self._attached += 1

    def begin_local_steps(self, device: torch.device) -> LocalSteps:
        """All ranks call this together, before the first model is hooked."""
        if self.local_steps is None:
            self.local_steps = LocalSteps(
                self.config.local_steps, self.open_ring(), self.store.masters, self.health, device
            )
            self.ddp_sync.workers = self.local_steps.workers
        return self.local_steps

    def hook_forward(self, wrapper: Any) -> None:
        """Hook the calls of `wrapper`, in which the forward passes of a model start."""
        # Hooks hold this object weakly, or a deleted model's memory would wait for the collector.
        reference = weakref.ref(self)
        is_ddp = isinstance(wrapper, DistributedDataParallel) and not isinstance(wrapper, LazyDDP)

        def before(module: Any, args: Any, kwargs: Any) -> None:
            models, trains = reference(), torch.is_grad_enabled()
            if is_ddp and (trains or will_broadcast_buffers(module)):
                activity.section = FORWARD
            # A `LazyDDP` is hooked as well as the DDP inside it.
            if models is not None and trains and (is_ddp or not models.ddp_sync.reducers):
                models.before_forward(samples_of_call(args, kwargs))
            if models is not None and trains and module.training:
                models.buffers.remember()
            if models is not None and trains and is_ddp:
                models.ddp_sync.before_call(module)

        def after(module: Any, *_: object) -> None:
            if (models := reference()) is not None:
                models.ddp_sync.after_call(module)

        def always_after(*_: object) -> None:
            if (models := reference()) is not None:
                models.health.annotate(sys.exc_info()[1])
            activity.section = None

        if is_ddp or self.buffers or self.store.sharded:
            hook = RunHook(outside_compiled_code(before))
            self._hooks.enter_context(wrapper.register_forward_pre_hook(hook, with_kwargs=True))
        if not is_ddp:
            return
        for name, parameter in wrapper.module.named_parameters():
            if name in wrapper.parameters_to_ignore:
                self.local_parameters.add(id(parameter))
        self.ddp_sync.add_model(wrapper)
        if self.local_steps is not None:
            self.local_steps.add_model(wrapper)
        hook = RunHook(outside_compiled_code(after))
        self._hooks.enter_context(wrapper.register_forward_hook(hook))
        hook = RunHook(outside_compiled_code(always_after))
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
            group = SingleRank() if self.world.size == 1 else self._group
            if group is None:
                end_abandoned_groups(self.world.device)
            self.ring = RingEngine(group, ring, self.world.machine_size)
            self.ring.residuals = self._residuals
            close_at_exit(self.ring)
        return self.ring

    def open_users_ring(self) -> RingEngine:
        """As `open_ring`, where no framework has told us the device or the machines."""
        self.ring = RingEngine(self._group, self.config.ring, on_connected=self.health.start)
        return self.ring

    def drop_ring(self) -> None:
        """Close a ring whose settings have changed, before any model was attached to it."""
        ring, self.ring = self.ring, None
        if ring is not None:
            ring.close()

    def close(self, error: BaseException | None = None) -> None:
        """End the exchange. After an `error` of this rank alone, the others are not waited for."""
        try:
            if error is None and self.local_steps is not None:
                with self.explaining():
                    self.local_steps.end_run()
        finally:
            self.health.close(error)
            if self.store.sharded is not None:
                self.store.sharded.stop_following_backward()
            if self._comm is not None:
                self._comm.end_helper()
            if self.ring is not None:
                self.ring.close(error)

    def warn_of_no_optimizer(self) -> None:
        if self.store.moves_state and not self._optimizers:
            warnings.warn(
                "Sharding and offload act on a prepared optimizer, and none has been prepared. "
                "Any other keeps all of its state on each card, and steps slowly on sharded rows.",
                stacklevel=1,
            )

    def release_models(self, *, orderly: bool) -> None:
        """Remove our hooks, and make the models whole unless the ranks are out of step.

        The masters stay, for a checkpoint.
        """
        self.sync.close()
        self.sync = self.ddp_sync
        self.buffers.clear()
        if self.local_steps is not None:
            self.local_steps.close()
        self.store.close(orderly=orderly)
        if self.frozen is not None:
            self.frozen.close(orderly=orderly)
        self.transforms.close()
        self._hooks.close()
