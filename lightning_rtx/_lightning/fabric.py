"""Fabric's strategy and precision plugin: they translate its hooks into calls on the `Driver`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rtx._comm.ring import Ring
from lightning_rtx._config import ConfigSource
from lightning_rtx._data.cursor import Cursor
from lightning_rtx._data.planner import BatchPlan
from lightning_rtx._errors import ConfigError
from lightning_rtx._lightning import saving
from lightning_rtx._lightning.casting import Casting
from lightning_rtx._lightning.ranks import Ranks
from lightning_rtx._loop.driver import Driver
from lightning_rtx._params.masters import full_optimizer_state
from lightning_rtx._step import gradients, start
from lightning_rtx._step.counts import Reduction
from lightning_rtx._step.gradients import parameters_of
from lightning_rtx._transforms import qat
from lightning_rtx._tuning import deferred

if TYPE_CHECKING:
    from lightning.fabric.strategies import DDPStrategy as _Base
else:
    _Base = object

_KEY = "lightning_rtx"


class FabricPrecision(Casting):
    _front_end = "Fabric"

    def __init__(self, precision: str = "16-mixed", **amp_fields: Any) -> None:
        super().__init__(precision, **amp_fields)
        self._driver = Driver(self.scaler)

    def convert_module(self, module: nn.Module) -> nn.Module:
        if not self._has_strategy and (level := self._transforms.amp.level) != "o1":
            raise ConfigError(
                f"With Fabric, amp.level={level!r} needs strategy='rtx', which saves the masters."
            )
        module = super().convert_module(module)
        self._driver.add_model(module, module)
        return module

    def forward_context(self) -> AbstractContextManager[Any]:
        # Under another strategy, only the model shows where it runs.
        parameter = next(self._transaction.parameters(), None)
        if parameter is not None and parameter.device.type != self._device_type:
            self._cast_on(parameter.device.type)
        return super().forward_context()

    def backward(
        self, tensor: Tensor, model: Any, *args: Any, num_items: Any = None, **kwargs: Any
    ) -> None:
        driver, reduction = self._driver, Reduction()
        samples = driver.samples()
        if samples is not None and driver.plan:
            # The user's loop divides by the plan's accumulation, unless it gives `num_items`.
            reduction = Reduction("mean", driver.plan.accumulation_steps)
            if num_items is not None and tensor is not None:
                tensor = tensor / reduction.divisor
        driver.backward(
            tensor, num_items, samples, reduction, lambda x: x.backward(*args, **kwargs)
        )

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        self._transaction.unscale(optimizer)

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        return self._driver.step(optimizer, **kwargs)


class FabricStrategy(Ranks, _Base):
    """Mixed into the `DDPStrategy` of either import of Fabric."""

    def __init__(self, config: ConfigSource = None, **ddp_kwargs: Any) -> None:
        super().__init__(config, **ddp_kwargs)
        self._has_optimizer = False

    @property
    def precision(self) -> Any:
        return self._precision or self._precision_class._plugins.Precision()

    @precision.setter
    def precision(self, plugin: Any) -> None:
        self._precision = self._own_plugin(plugin)

    @property
    def _driver(self) -> Driver:
        return self.precision._driver

    @property
    def ring(self) -> Ring | None:
        """None before the first model is set up, or with `ring.enable` off."""
        return self._driver.ring if self._precision else None

    @property
    def plan(self) -> BatchPlan | None:
        """With elasticity, after `launch`. Final once the training loader is set up."""
        return self._driver.plan if self._precision else None

    @property
    def is_accumulating(self) -> bool:
        """With elasticity: the batch in hand is not the last of its step."""
        cursor = self._driver.cursor
        if cursor is None or cursor.index is None:
            raise ConfigError("is_accumulating is known only inside an elastic training loader.")
        return not cursor.closes_step

    @property
    def metrics(self) -> dict[str, float]:
        """The latest step's `rtx/` metrics, for `fabric.log_dict`."""
        return dict(self._driver.metrics)

    def setup_environment(self) -> None:
        super().setup_environment()
        self._configure(self.precision)
        if self.config.gradient_merge.enable:
            raise ConfigError(
                "gradient_merge cannot be used with Fabric, where your loop decides when to step. "
                "Accumulate there, and turn the section off."
            )
        self._driver.start(self.config, self.global_rank, self._world())
        self._driver.will_announce = True

    def _setup_distributed(self) -> None:
        self._start_group(super()._setup_distributed)

    def setup_module(self, module: nn.Module) -> Any:
        precision = self.precision.precision
        start.require_same_run(self.config, module, self.root_device, precision=precision)
        self._choose_ddp_kwargs(module)
        driver, given = self._driver, self._user_ddp_kwargs
        wrapper: nn.Module
        if deferred.needs_lazy_ddp(driver):
            wrapper = deferred.wrap(driver, module, module, given, self._accumulation, Path())
        else:
            driver.distribute(module, wrapper := super().setup_module(module), given)
        self._driver.add_model(module, wrapper)
        return wrapper

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._driver.add_optimizer(optimizer)
        self._has_optimizer = True
        return optimizer

    def _accumulation(self) -> int:
        return self.plan.accumulation_steps if self.plan else 1

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return self._driver.transforms.weights.state_dict(_unwrapped(module))

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        is_sharded = self._precision is not None and self._driver.transforms.stage
        return (
            full_optimizer_state(optimizer)
            if is_sharded
            else super().get_optimizer_state(optimizer)
        )

    def clip_gradients_value(
        self, module: nn.Module, optimizer: Optimizer, clip_val: float
    ) -> None:
        self._driver.transaction.unscale(optimizer)
        gradients.clip_by_value(parameters_of(optimizer), clip_val)

    def process_dataloader(self, dataloader: Any) -> Any:
        driver = self._driver
        if driver.run is None or driver.has_loader:
            return dataloader
        is_dealt = isinstance(
            getattr(dataloader, "sampler", None), torch.utils.data.DistributedSampler
        )
        ours = driver.add_loader(dataloader, may_be_sharded=not is_dealt)
        start.refuse_static_accumulation(self._ddp_kwargs, driver.run.plan.accumulation_steps)
        return _Loader(ours, driver.cursor) if driver.cursor else dataloader

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        """A norm that is not finite is no error here: the step will be skipped."""
        return self._driver.clip([optimizer], parameters_of(optimizer), max_norm, norm_type)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        content = self._convert_stateful_objects_in_state(state, filter=filter or {})
        if any(isinstance(value, Optimizer) for value in state.values()):
            content[_KEY] = self._driver.state()
        for name, model in _models_in(state).items():
            if self._driver.run and name in content:
                self._driver.transaction.statistics.rewind(model, content[name])
            if ranges := qat.ranges_of(model):
                content.setdefault(qat.CHECKPOINT_KEY, {})[name] = ranges
        if self.is_global_zero:
            saving.save(self.checkpoint_io, content, path, storage_options)

    def load_checkpoint(self, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Our state travels with the optimizer's: loading only weights starts a new run."""
        rest = super().load_checkpoint(path, state, *args, **kwargs)
        ours, ranges = rest.pop(_KEY, None), rest.pop(qat.CHECKPOINT_KEY, {})
        for name, model in _models_in(state if isinstance(state, dict) else {}).items():
            if name in ranges:
                self._driver.transforms.quantize(model)
            qat.load_ranges(model, ranges.get(name, {}))
        values = state.values() if isinstance(state, dict) else ()
        if any(isinstance(v, Optimizer) for v in values) or (
            not state and self._has_optimizer and ours
        ):
            self._driver.load(ours)
        return rest


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module


def _models_in(state: dict[str, Any]) -> dict[str, nn.Module]:
    return {name: _unwrapped(each) for name, each in state.items() if isinstance(each, nn.Module)}


class _Loader:
    """The re-batched loader. During a pass, its length is what that pass yields."""

    def __init__(self, loader: Any, cursor: Cursor) -> None:
        vars(self).update(vars(loader))  # where Fabric's own wrapper looks for attributes
        self._loader, self._cursor = loader, cursor

    def __len__(self) -> int:
        sampler = self._cursor.sampler
        done = 0 if self._cursor.index is None else sampler.start[1] * sampler.accumulation
        return len(sampler) - done

    def __iter__(self) -> Iterator[Any]:
        return self._cursor.follow(partial(iter, self._loader))
