"""The front end for Fabric: its precision plugin and its strategy."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DistributedSampler

from lightning_rtx._checkpoint import RANGES_KEY, load_ranges, ranges_of
from lightning_rtx._compat import lightning as private
from lightning_rtx._compat.hooks import RunHook
from lightning_rtx._config import ConfigSource
from lightning_rtx._errors import ConfigError
from lightning_rtx._frontends.lightning import StrategyBase, calling_ranks, saving_ranks, unwrapped
from lightning_rtx._frontends.lightning_loader import WrappedLoader, keeping_place
from lightning_rtx._frontends.lightning_precision import PrecisionBase
from lightning_rtx._session import (
    BatchPlan,
    RunState,
    Session,
    World,
    check_static_graph,
    elastic_data,
)

if TYPE_CHECKING:
    from lightning.fabric.strategies import DDPStrategy as _Base
else:
    _Base = object

_KEY = "lightning_rtx"


class FabricPrecision(PrecisionBase):
    """Mixed into the `Precision` of either import of Fabric. It also works without our strategy."""

    _front_end = "Fabric"

    @property
    def _session(self) -> Session:
        """Our strategy begins the run at launch. Without that, the first use begins one."""
        if self._latest_session is not None:
            return self._latest_session
        world = World(1 if self._has_strategy else None)  # before its launch, there is one rank
        return self._begin_run(None, world, None, infer_batch_end=True)

    def convert_module(self, module: nn.Module) -> nn.Module:
        level = self._amp.level
        if not self._has_strategy and level != "o1":
            raise ConfigError(
                f"With Fabric, amp.level={level!r} needs strategy='rtx', which saves the masters."
            )
        module = self._stock.convert_module(module)
        self._session.convert_model(module)
        return module

    def forward_context(self) -> AbstractContextManager[Any]:
        if self._latest_session is None and self._has_strategy:
            return self._stock.forward_context()
        models = list(self._session.modules())
        # Under another strategy, only the model shows where it runs.
        parameter = next((p for model in models for p in model.parameters()), None)
        if parameter is not None and parameter.device.type != self._device_type:
            self._cast_on(parameter.device.type)
        if torch.is_grad_enabled() and any(model.training for model in models):
            self._session.snapshot_buffers()
        return super().forward_context()

    def backward(
        self, tensor: Tensor, model: Any, *args: Any, num_items: Any = None, **kwargs: Any
    ) -> None:
        session, known = self._session, {}
        if session.data and session.cursor and session.cursor.index is not None:
            # The user's loop divides by the plan's accumulation, unless it gives `num_items`.
            steps = session.data.plan.accumulation_steps
            known = {"accumulation": steps, "window": len(session.cursor.window)}
            known["divided_by"] = steps if num_items is None else 1
        micro_batch = session.micro_batch(num_items, **known)
        session.backward(tensor, micro_batch, lambda scaled: scaled.backward(*args, **kwargs))

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        self._session.unscale(optimizer)

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        return self._session.step_in_loop(optimizer, **kwargs)


class FabricStrategy(StrategyBase, _Base):
    """Mixed into the `DDPStrategy` of either import of Fabric."""

    def _set_up(self, config: ConfigSource, given: dict[str, Any]) -> None:
        super()._set_up(config, given)
        self._loaded: _Loaded | None = None

    def _take_over(self, config: ConfigSource) -> None:
        super()._take_over(config)
        self.precision = private.fabric_precision(self)

    @property
    def precision(self) -> Any:
        return self._plugin or self._precision_class._plugins.Precision()

    @precision.setter
    def precision(self, plugin: Any) -> None:
        private.fabric_precision.set(self, self._take_plugin(plugin))

    @property
    def plan(self) -> BatchPlan | None:
        """With elasticity, it is made in `launch`, and is final once the loader is set up."""
        return (
            self._latest_session.data.plan
            if self._latest_session and self._latest_session.data
            else None
        )

    @property
    def is_accumulating(self) -> bool:
        """With elasticity, whether the batch in hand is not the last of its step."""
        session = self._latest_session
        if not (session and session.data and session.cursor) or session.cursor.index is None:
            raise ConfigError("is_accumulating is known only inside an elastic training loader.")
        session.data.allow_more_micro_batches()
        return not session.cursor.closes_step

    def retry_on_oom(self, train: Callable[[Any], Any], batch: Any) -> Any:
        """Call `train(batch)`, which runs forward and backward, and return its result detached.

        With `elasticity.recover_oom`, a rank that runs out of memory calls it on smaller parts of
        the batch, and the step's earlier calls are made again. So it must do nothing else.
        """
        place = partial(move_data_to_device, device=self.root_device)
        return self._session.retry_on_oom(train, batch, place)

    @property
    def metrics(self) -> dict[str, float]:
        """The latest step's `rtx/` metrics, for `fabric.log_dict`."""
        return dict(self._latest_session.metrics) if self._latest_session else {}

    @property
    def should_stop(self) -> bool:
        """Whether any rank has got SIGTERM. It turns true on all ranks at the end of one step.

        The signal is caught from the first time that this is read.
        """
        return self._session.should_stop()

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        """Scripts call it before they save on one rank."""
        if self._latest_session:
            self._latest_session.synchronize_workers(may_defer=True)
        super().barrier(*args, **kwargs)

    def all_reduce(self, *args: Any, **kwargs: Any) -> Any:
        with self._collective():
            return super().all_reduce(*args, **kwargs)

    @private.fabric_setup_distributed.override
    def _setup_our_group(self) -> None:
        self._start_group(private.fabric_setup_distributed(super()))

    def setup_environment(self) -> None:
        super().setup_environment()
        self._configure_plugin()
        if self.config.gradient_merge.enable:
            raise ConfigError(
                "gradient_merge cannot be used with Fabric, where your loop decides when to step. "
                "Accumulate there, and turn the section off."
            )
        self._begin_run()
        # As under DDP, `loss.backward()` will do where `fabric.backward` would change no number.
        session = self._session
        is_plain = session.amp.dtype is None and not (session.data or session.sharding_stage)
        private.allow_plain_backward(self._plugin, is_plain)

    def _begin_run(self) -> None:
        """After a second launch, the script may go on with the models of the first."""
        plugin, config, world = self._plugin, self.config, self._world()
        data = elastic_data(config, world) if config.elasticity.enabled else None
        if self._latest_session and self._latest_session.config is config:
            self._latest_session.restart(plugin._amp, world, data)
        else:
            plugin._state.clear_residuals()
            plugin._begin_run(config, world, data, infer_batch_end=True, print_banner=True)

    @contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with super().module_init_context(empty_init), self._building_on_card():
            yield

    def module_to_device(self, module: nn.Module) -> None:
        session = self._latest_session
        if not (session and session.moves_models and module in session.modules()):
            super().module_to_device(module)

    def setup_module(self, module: nn.Module) -> Any:
        self._check_no_other_hook()
        session, given, made = self._session, private.ddp_kwargs(self), []
        if session.needs_lazy_ddp:
            call = nn.Module.__call__
            return session.prepare_lazily(module, module, given, call, self._accumulation, Path())

        def wrap(keywords: dict[str, Any]) -> nn.Module:
            made.append(module if self._stands_for_one_device else self._make_ddp(module, keywords))
            return made[0]

        self._session.prepare_model(module, given, wrap)
        return made[0]

    def setup_module_and_optimizers(self, *args: Any, **kwargs: Any) -> Any:
        made = super().setup_module_and_optimizers(*args, **kwargs)
        for scheduler in filter(None, made[2:]):  # which older versions do not take
            _hold_on_skips(scheduler, self._session.state)
        return made

    def _accumulation(self) -> int:
        return self.plan.accumulation_steps if self.plan else 1

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._session.prepare_optimizer(optimizer)
        optimizer.register_load_state_dict_pre_hook(RunHook(self._before_optimizer_loads))
        if self._loaded and self._loaded.is_in(optimizer):
            self._resume()
        return optimizer

    def process_dataloader(self, dataloader: Any) -> Any:
        dataloader = super().process_dataloader(dataloader)
        session, data = self._session, self._session.data
        if data is None or data.has_loader:
            return dataloader
        sampler: Any = getattr(dataloader, "sampler", None)
        is_wrapper = type(sampler).__name__ == "DistributedSamplerWrapper"  # round the user's own
        ours = session.prepare_loader(
            dataloader,
            may_be_sharded=not isinstance(sampler, DistributedSampler),
            sampler=private.wrapped_sampler(sampler.dataset) if is_wrapper else None,
        )
        check_static_graph(private.ddp_kwargs(self).get("static_graph"), self._accumulation())
        if session.cursor:
            return WrappedLoader(ours, session.cursor.wrap_iterator, session.cursor.pass_length)
        kept, checking = keeping_place(dataloader, data), data.checking_wrapper()
        return WrappedLoader(kept, checking) if checking else kept

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        """A norm that is not finite is no error here: the step will be skipped."""
        return self._session.clip([optimizer], max_norm, norm_type)

    def clip_gradients_value(
        self, module: nn.Module, optimizer: Optimizer, clip_val: float
    ) -> None:
        self._session.clip([optimizer], clip_val, "value")

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return self._session.checkpointer.model_state(unwrapped(module))

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._latest_session and self._latest_session.sharding_stage:
            return self._latest_session.checkpointer.optimizer_state(optimizer)
        return super().get_optimizer_state(optimizer)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        checkpointer, values = self._session.checkpointer, state.values()
        with checkpointer.saving(saving_ranks(), writes=self.is_global_zero):
            content = private.fabric_convert_state(self)(state, filter=filter or {})
            if any(isinstance(each, Optimizer) or _is_optimizer_state(each) for each in values):
                content[_KEY] = checkpointer.run_state()
            for name, model in _models_in(state).items():
                if ranges := ranges_of(model):
                    content.setdefault(RANGES_KEY, {})[name] = ranges
            content = checkpointer.gathered(content)
        self._write(content, path, storage_options)

    def load_checkpoint(self, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Our state travels with the optimizer's, so loading only weights starts a new run."""
        self._loaded = None
        local = Path(path) if isinstance(path, str | Path) else None
        loading = self._session.checkpointer.loading(local, calling_ranks())
        with loading as found, self._mapping_checkpoints():
            source = path if found in (None, local) else found
            rest = super().load_checkpoint(source, state, *args, **kwargs)
        ours, ranges = rest.pop(_KEY, None), rest.pop(RANGES_KEY, {})
        filled = state if isinstance(state, dict) else {}
        for name, model in _models_in(filled).items():
            if name in ranges or ranges_of(model):
                load_ranges(model, ranges.get(name, {}), self.config)
        self._loaded = _Loaded(ours, [*rest.values(), *filled.values()])
        if any(isinstance(each, Optimizer) for each in filled.values()):
            self._resume()
        return rest

    def _before_optimizer_loads(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        if self._loaded and self._loaded.holds(state):
            self._resume()

    def _resume(self) -> None:
        assert self._loaded is not None
        ours, self._loaded = self._loaded.ours, None
        self._session.checkpointer.load_run_state(ours or {"elasticity": None})

    def teardown(self) -> None:
        if self._latest_session:
            self._latest_session.close()
        super().teardown()


def _hold_on_skips(scheduler: Any, run_state: RunState) -> None:
    """Let a scheduler that has moved with every step so far stand still after a skipped one.

    It gets a subclass, since an attribute of its own would be part of its `state_dict`.
    """
    stock, reference = type(scheduler), weakref.ref(run_state)

    def step(self: Any, *args: Any, **kwargs: Any) -> None:
        state = reference()
        has_kept_pace = state is not None and self.last_epoch >= state.steps - state.skipped_steps
        if not (state and state.last_step_skipped and has_kept_pace):
            stock.step(self, *args, **kwargs)

    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        return object.__new__, (stock,), vars(self)

    if isinstance(scheduler, LRScheduler):
        scheduler.__class__ = type(
            stock.__name__, (stock,), {"step": step, "__reduce_ex__": reduce}
        )


class _Loaded:
    """Our part of a checkpoint that `fabric.load` has handed to the script.

    Fabric does not say what the script does with it. If it loads an optimizer's state from that
    checkpoint, it is resuming. Only enough of each such state is kept to recognise it.
    """

    def __init__(self, ours: Mapping[str, Any] | None, values: list[Any]) -> None:
        self.ours, found = ours, list(filter(_is_optimizer_state, values))
        self._groups = [each["param_groups"] for each in found]
        self._firsts = [_first_sums(each["state"]) for each in found]

    def holds(self, state: Mapping[str, Any]) -> bool:
        return any(state.get("param_groups") is groups for groups in self._groups)

    def is_in(self, optimizer: Optimizer) -> bool:
        """Whether an optimizer has loaded from it before it was set up."""
        sums = _first_sums(optimizer.state)
        return bool(sums) and sums in self._firsts


def _first_sums(state: Mapping[Any, Any]) -> list[float]:
    first: Any = next(iter(state.values()), {})
    values = first.values() if isinstance(first, Mapping) else ()
    return [each.cpu().abs().double().sum().item() for each in values if type(each) is Tensor]


def _is_optimizer_state(value: object) -> bool:
    return isinstance(value, Mapping) and "state" in value and "param_groups" in value


def _models_in(state: dict[str, Any]) -> dict[str, nn.Module]:
    return {name: unwrapped(each) for name, each in state.items() if isinstance(each, nn.Module)}
