"""The ring, the transaction and elasticity, joined for a loop that the user runs."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_rtx._comm.communicator import SingleRank
from lightning_rtx._comm.ring import Ring, link_residuals, loose_calls
from lightning_rtx._config import RTXConfig
from lightning_rtx._data.cursor import Cursor
from lightning_rtx._data.planner import BatchPlan
from lightning_rtx._data.run import ElasticData, refuse_summing
from lightning_rtx._errors import ElasticityConfigError, RTXError
from lightning_rtx._loop.bypass import BypassCheck
from lightning_rtx._loop.handle import LazyDDP
from lightning_rtx._step import gradients, residual_state, start, stepping
from lightning_rtx._step.backward import counts_of
from lightning_rtx._step.counts import Reduction
from lightning_rtx._step.gradients import parameters_of
from lightning_rtx._step.metrics import StepMetrics
from lightning_rtx._step.scaler import LossScaler, alone, find_comm, guard_forward
from lightning_rtx._transforms import qat
from lightning_rtx._transforms.run import World, transforms_of

_FORMAT = 1


class Driver:
    """A front end makes one, and tells it of its models, optimizers and loaders."""

    def __init__(self, scaler: LossScaler) -> None:
        self.scaler, self.transaction = scaler, scaler._transaction
        self.transforms = transforms_of(scaler)
        self.config = RTXConfig(ring={"enable": False})
        self.ring: Ring | None = None
        self.run: ElasticData | None = None
        self.cursor: Cursor | None = None
        self.has_loader = False
        self.steps = 0
        self.metrics: dict[str, float] = {}
        """Of the latest step."""
        self.will_announce = False
        """The first backward prints the start line, since the plan is final by then."""
        self.on_step: Callable[[], None] | None = None
        self._size = 1
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._bypass = BypassCheck()
        self._meter = StepMetrics(scaler, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.scaler,)  # for a spawning launcher, before anything has started

    def detached(self) -> "Driver":
        """One with the same scale, that knows no model and no other rank."""
        scaler = LossScaler(**dict(self.transaction.scale.rule))
        scaler.load_state_dict(self.scaler._numbers())
        scaler._transaction.find_comm = alone
        return Driver(scaler)

    @property
    def plan(self) -> BatchPlan | None:
        return self.run.plan if self.run else None

    def start(self, config: RTXConfig, rank: int, world: World, seed: int | None = None) -> None:
        """Begin a run, and let go of the last. A world size that does not fit is refused here."""
        self.config, self._size = config, world.size
        self.transforms.start(config, world)
        self.transaction.forget_run()
        self.run, self.cursor, self.has_loader = None, None, False
        if world.size == 1:
            self.transaction.find_comm = alone
        if config.elasticity.enabled:
            refuse_summing(config)
            self.run = ElasticData(config.elasticity, rank, world.size, seed)

    def open_ring(self, group: dist.ProcessGroup | None = None) -> Ring | None:
        """All ranks make the first call together."""
        if self.ring is None and self.config.ring.enable:
            where: Any = group if dist.is_initialized() else SingleRank()
            self.ring = start.ring_for(self.config, where)
            self._meter = StepMetrics(self.scaler, self.ring)
            link_residuals(self.ring, self.transaction.residuals)
            if self._size > 1:
                self.transaction.find_comm = partial(find_comm, self.ring)
        return self.ring

    def close(self) -> None:
        if self.ring is not None:
            self.ring.close()

    def drop_ring(self) -> None:
        """Its settings have changed, before any model was joined to it."""
        self.close()
        self.ring = None
        if self._size > 1:
            self.transaction.find_comm = partial(find_comm, None)

    def distribute(
        self, model: nn.Module, wrapper: nn.Module, ddp_kwargs: Mapping[str, Any]
    ) -> None:
        """Join a converted model to the ring. A `LazyDDP` gets its DDP here, if it needs one."""
        if isinstance(handle := wrapper, LazyDDP):
            wrapper = model
            is_trained = any(parameter.requires_grad for parameter in model.parameters())
            if self._size > 1 and is_trained and not self.transforms.replaces_ddp:
                device = self.transforms.world.device
                keywords = start.ddp_arguments(self.config, ddp_kwargs, model)
                cards = None if device.type == "cpu" else [device]
                wrapper = DistributedDataParallel(handle.module, cards, **keywords)
                handle.route(wrapper)
        if isinstance(wrapper, DistributedDataParallel):
            self.open_ring(
                None if wrapper.process_group is dist.group.WORLD else wrapper.process_group
            )
        elif self.transforms.replaces_ddp:
            self.open_ring()
        self.transforms.distribute(model, wrapper, self.ring, ddp_kwargs)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self.transaction.expect([optimizer])
        self.transforms.add_optimizer(optimizer)

    def add_model(self, model: nn.Module, wrapper: nn.Module) -> None:
        """`wrapper` is what the user will call: DDP around the model, or the model."""
        if isinstance(wrapper, DistributedDataParallel):
            self._bypass.watch(wrapper)
        if wrapper is not model or model not in self._models:
            guard_forward(self.transaction, wrapper, model)
        self._models.add(model)

    def add_loader(self, loader: Any, *, may_be_sharded: bool = False) -> Any | None:
        """Take the training loader. Gives one in our order, or None if it must stay as it is."""
        assert self.run is not None
        self.has_loader = True
        ours = self.run.adopt(loader, may_be_sharded=may_be_sharded)
        self.run.check_first_batch(loader)
        self.transaction.usual_weight = self.run.usual_weight
        self.cursor = Cursor(self.run, self.run.sampler) if self.run.sampler else None
        return ours

    def samples(self) -> int | None:
        """In the micro-batch that the loop has in hand, if our sampler made it."""
        if self.run is None:
            return None
        if not self.has_loader or (self.cursor and self.cursor.index is None):
            raise ElasticityConfigError(
                "With elasticity, a backward must be on a batch of the training loader, so that "
                "the global batch is held. Prepare that loader before any other, and iterate over "
                "what you get back."
            )
        return self.run.samples_in(self.cursor.index or 0) if self.cursor else None

    def backward(
        self,
        loss: Tensor | None,
        num_items: Any,
        samples: int | None,
        reduction: Reduction,
        run: Callable[[Tensor], None],
    ) -> None:
        if self.will_announce and not (dist.is_initialized() and dist.get_rank()):
            facts = self.transforms.world.device, self.transforms.amp.precision, self.plan
            print(start.start_line(self.config, self._size, *facts), flush=True)
        self.will_announce = False
        for model in self._models:  # which a new run may go on with
            self.transaction.watch(model)
        self.transaction.reduction, backward = reduction, self.scaler._backward
        counts = counts_of(0 if loss is None else num_items, samples)
        if loss is None or not counts.weight:
            loss = backward.empty_loss([] if loss is None else [loss])
        with backward.running(loss, counts) as scaled:
            run(scaled)

    def clip(
        self,
        optimizers: list[Optimizer],
        parameters: Iterable[Tensor],
        max_norm: float,
        norm_type: float,
    ) -> Tensor:
        """Clip the true gradients of `parameters`, and give their norm."""
        chosen = self.current(parameters)
        owners = self.owners(optimizers, chosen)
        if len(owners) == 1 and norm_type == 2 and not self.transaction.is_agreed(owners[0]):
            whole = {p for p in parameters_of(owners[0]) if p.requires_grad}
            if whole == set(chosen):
                stepping.clip(self.transaction, owners[0], max_norm)
                decision = self.transaction.unscale(owners[0])
                norm = decision.norm if decision.is_clean else math.nan
                return torch.full((), norm, dtype=torch.float32, device=chosen[0].device)
        for optimizer in owners:
            self.transaction.unscale(optimizer)
        return gradients.clip_by_norm(chosen, max_norm, float(norm_type), self.transforms.shards)

    def current(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """The trained ones, of a list that the script may have made before they were sharded."""
        replaced = self.transforms.weights.replaced
        found = (replaced.get(parameter, parameter) for parameter in parameters)
        return [parameter for parameter in found if parameter.requires_grad]

    def owners(self, optimizers: list[Optimizer], parameters: Iterable[Tensor]) -> list[Optimizer]:
        chosen = set(parameters)
        return [each for each in optimizers if not chosen.isdisjoint(parameters_of(each))]

    def step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any
    ) -> Any:
        cursor = self.cursor if self.cursor and self.cursor.index is not None else None
        if cursor and not cursor.closes_step:
            raise ElasticityConfigError(
                f"The optimizer was stepped in the middle of a step. The run needs {self.plan}."
            )

        def check() -> None:
            is_averaged = self.transforms.shards > 1 or (self.ring and loose_calls(self.ring))
            if self._size > 1 and not is_averaged:
                self._bypass.at_step(optimizer)

        run = partial(optimizer.step, **kwargs)
        result = stepping.step(self.transaction, optimizer, closure, check, run)
        if cursor:
            cursor.end_step()
        if self.transaction.is_batch_over():
            self.transaction.update()
            self.steps, self.metrics = self.steps + 1, self._meter.read()
            if self.on_step:
                self.on_step()
        return result

    def state(self) -> dict[str, Any]:
        """All ranks call this together."""
        ranges = [qat.ranges_of(model) for model in self.transforms.models]
        return ({"ranges": ranges} if any(ranges) else {}) | {
            "format": _FORMAT,
            "world_size": self._size,
            "steps": self.steps,
            "scaler": self.scaler._numbers() | residual_state.gathered(self.transaction),
            "elasticity": self.run.state() if self.run else None,
        }

    def load(self, state: Mapping[str, Any] | None) -> None:
        """None stands for a stock checkpoint."""
        if self.run and not (state and state["elasticity"]):
            self.run.warn_of_stock_checkpoint()
        if state is None:
            return
        if state["format"] > _FORMAT:
            raise RTXError(
                f"The checkpoint's lightning-rtx state has format {state['format']}, and this "
                f"version reads up to {_FORMAT}. Upgrade lightning-rtx."
            )
        if self.run and state["elasticity"]:
            self.run.load(state["elasticity"])
        self.scaler.load_state_dict(state["scaler"])
        self.steps = state["steps"]
        for model, ranges in zip(self.transforms.models, state.get("ranges", ()), strict=False):
            qat.load_ranges(model, ranges)
