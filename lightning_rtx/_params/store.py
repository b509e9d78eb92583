"""The parameters of one run: what its optimizers step on, and what its checkpoints hold."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.engine import RingEngine
from lightning_rtx._compat.autograd import local_shard
from lightning_rtx._config import RTXConfig
from lightning_rtx._hooks import RunHook
from lightning_rtx._modules import retype, untracked
from lightning_rtx._params.averages import Average, add_master, remove_master, watch_copies
from lightning_rtx._params.layout import ShardingLayout
from lightning_rtx._params.masters import MasterParameters, reconciled, replace_parameters
from lightning_rtx._params.optimizers import check_masters_supported, check_shardable
from lightning_rtx._params.partition import Zero1Partition, gather_shards
from lightning_rtx._params.rounding import RoundingMonitor
from lightning_rtx._step.gradients import parameters_of

if TYPE_CHECKING:
    from lightning_rtx._params.sharded import ShardedParameters
    from lightning_rtx._params.shards import Dim0Shards


class ParameterStore:
    """Keeps the fp32 masters and the shards of a run's parameters, and steps optimizers on them.

    Each model goes through `add_model`, then DDP if it has one, then `distribute`. Optimizers come
    at any time. The tuner may replace `config` and `layout` until the first `distribute`.
    """

    def __init__(
        self,
        config: RTXConfig,
        layout: ShardingLayout,
        world: Communicator,
        *,
        level: str,
        steps_in_fp32: bool,
    ) -> None:
        self.config, self.layout = config, layout
        self.sharded: ShardedParameters | None = None
        """What runs in place of DDP in stages 2 and 3, from `distribute` until `close`."""
        self._world, self._level, self._steps_in_fp32 = world, level, steps_in_fp32
        self._masters = MasterParameters(world, keeps_masters=level == "o2")
        self._shards: Dim0Shards | None = None
        self._replaced: dict[Tensor, Tensor] = {}
        """The sharded parameter that has taken each original's place."""
        self._downcast: dict[Tensor, str] = {}
        """Each low-precision parameter as it was before sharding, with its name in quotes."""
        self._frozen: set[Tensor] = set()
        """The low-precision parameters that were frozen at setup."""
        self._averages: set[Tensor] = set()
        self._rounding = RoundingMonitor(level)
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        """An ordered set: all ranks must admit optimizers in the same order."""
        self._is_distributed = False
        self._undo = ExitStack()

    @property
    def steps_on_masters(self) -> bool:
        """Whether optimizers step on other tensors than those that they were given."""
        return self._steps_in_fp32 or bool(self.layout.stage)

    @property
    def shards(self) -> int:
        """How many ranks hold one copy of the gradients between them."""
        return self._shards.degree if self._shards else 1

    @property
    def has_full_fp32_gradients(self) -> bool:
        """Whether backward leaves each rank its own unsharded gradients, and none was downcast."""
        return not self._downcast and self._shards is None

    def add_model(self, model: nn.Module, downcast: Mapping[Tensor, Tensor]) -> None:
        """`downcast` holds the model's low-precision parameters, with their former values."""
        if model in self._models:
            return
        self._models.add(model)
        for parameter in model.parameters():  # a copy of a model may be trained in its turn
            if isinstance(parameter, Average) and parameter not in self._averages:
                remove_master(parameter)
        named = model.named_parameters()
        self._downcast.update((p, f"'{name}'") for name, p in named if p in downcast)
        self._frozen.update(p for p in downcast if not p.requires_grad)
        self._undo.enter_context(watch_copies(model, downcast))
        if self._steps_in_fp32:
            self._masters.add(downcast)
        if self._level == "o2" or self.layout.stage:
            self._undo.enter_context(model.register_load_state_dict_pre_hook(RunHook(self._load)))

    def distribute(
        self,
        model: nn.Module,
        comm: Communicator,
        engine: RingEngine | None,
        device: torch.device,
        *,
        bucket_mb: float,
        shares_buffers: bool,
    ) -> None:
        """Give all ranks of `comm` the same masters, and shard. All ranks call this together.

        In stages 2 and 3, this also moves the model to `device`.
        """
        self._masters.broadcast(model.parameters(), comm)
        if self.layout.stage:
            assert engine is not None
            degree = self.layout.degree
            groups = [range(first, first + degree) for first in range(0, self._world.size, degree)]
            group = engine.branch(groups, "parameters").comm
            if self.layout.stage > 1:
                self._shard(model, engine, group, device, bucket_mb, shares_buffers)
            elif self._masters.partition.degree == 1:
                self._masters.partition = Zero1Partition(group, self.config.sharding)
        self._is_distributed = True
        self._find_averages({p for p in self._downcast if p.requires_grad} - self._averages)
        if self.steps_on_masters:
            self._masters.unadmitted.update(model.parameters())
            for optimizer in self._optimizers:
                self._admit(optimizer)

    def _shard(
        self,
        model: nn.Module,
        engine: RingEngine,
        group: Communicator,
        device: torch.device,
        bucket_mb: float,
        shares_buffers: bool,
    ) -> None:
        from lightning_rtx._params.sharded import ShardedParameters  # DTensor is slow to import

        if self.sharded is None:
            self.sharded = ShardedParameters(
                self.config.sharding, self.layout, engine, self._world, group, device
            )
            self._masters.partition = self._shards = self.sharded.shards
        for each in self.sharded.add(model, bucket_mb, shares_buffers=shares_buffers):
            self._replaced[each.original] = each.parameter
            self._masters.transfer(each.original, each.parameter)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer in self._optimizers:
            return
        self._optimizers[optimizer] = None
        if self._steps_in_fp32:
            check_masters_supported(optimizer, f"amp.level={self._level!r}")
        if self.steps_on_masters:
            self._masters.watch_state(optimizer)
            if self._is_distributed:
                self._admit(optimizer)

    def _admit(self, optimizer: Optimizer) -> None:
        if stage := self.layout.stage:
            in_pieces = stage == 1 and self.config.sharding.enable_overlap
            check_shardable(optimizer, stage, in_pieces=in_pieces)
        replace_parameters(optimizer, self._replaced)
        self._masters.admit(optimizer)

    def current(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Map a list that the script made before sharding to the parameters that are trained."""
        return [self._replaced.get(parameter, parameter) for parameter in parameters]

    def master_of(self, parameter: Tensor) -> Tensor | None:
        """This rank's part of a parameter's fp32 master, if it has one."""
        return self._masters.values.get(parameter)

    def upcast(self, parameters: Sequence[Tensor]) -> None:
        """Give low-precision parameters fp32 gradients, so that these can be unscaled in place."""
        self._masters.upcast(parameters)

    def downcast(self, parameters: Sequence[Tensor]) -> None:
        """Undo `upcast`, before a backward adds to the gradients again."""
        self._masters.downcast(parameters)

    def step(self, optimizer: Optimizer, run: Callable[[], Any], multiplier: float) -> Any:
        """Call `run`, which steps the optimizer, on the gradients times `multiplier`.

        The multiplier must be 1 unless the store `steps_on_masters`.
        """
        if not self.steps_on_masters:
            assert multiplier == 1
            return run()
        if self._averages:
            self._release(p for p in parameters_of(optimizer) if p.grad is not None)
        return self._masters.step(optimizer, run, multiplier)

    def end_step(self, *, keep: bool) -> None:
        """All ranks call this together. `keep` is false for a skipped step."""
        if self.sharded and keep:
            self.sharded.end_step()
        if self._downcast and keep and self._rounding.is_due():
            self._check_rounding()

    def _check_rounding(self) -> None:
        names = dict(zip(self.current(self._downcast), self._downcast.values(), strict=True))
        # Lightning freezes trained parameters too, while another optimizer has its turn.
        frozen = {p for p in self.current(self._frozen) if not p.requires_grad}
        trained = {p for each in self._optimizers for p in parameters_of(each)} - frozen
        self._find_averages(trained)
        stepped = {p: name for p, name in names.items() if p in trained}
        others = {p: n for p, n in names.items() if p not in trained and p not in self._averages}
        self._rounding.check_untrained(others)
        if self._shards:
            self._rounding.check_for_teacher(others, stepped)
        if self._level == "o3":
            self._rounding.check_trained([p for p in stepped if p.requires_grad])

    def _find_averages(self, trained: set[Tensor]) -> None:
        """Any other weight of a trained one's shape may be its moving average, so gets a master."""
        self._release(trained)
        shapes, masters = {p.shape for p in trained}, self._masters
        for parameter in self._downcast.keys() - trained if self._shards is None else ():
            if type(parameter) is nn.Parameter and parameter.shape in shapes:
                values = masters.values.pop(parameter, None)
                # Replicas would differ if only the owner began from the unrounded values.
                add_master(parameter, None if masters.partition.has_owner(parameter) else values)
                self._averages.add(parameter)

    def _release(self, parameters: Iterable[Tensor]) -> None:
        for parameter in self._averages.intersection(parameters):
            self._averages.remove(parameter)
            if isinstance(parameter, Average) and (values := remove_master(parameter)) is not None:
                self._masters.load(parameter, values)

    def state_dict(self, model: nn.Module) -> dict[str, Any]:
        """The model's full tensors, from the masters if there are any.

        With sharding, all ranks call this together.
        """
        if self._shards is None and not self._masters.keeps_masters:
            with untracked():  # which gives plain tensors for averages
                return model.state_dict()
        state = model.state_dict(keep_vars=True)
        tensors = {id(value): value for value in state.values() if isinstance(value, Tensor)}
        full = {key: self._full_tensor(tensor) for key, tensor in tensors.items()}  # ties stay ties
        state.update({name: full.get(id(value), value) for name, value in state.items()})
        return state

    def _full_tensor(self, tensor: Tensor) -> Tensor:
        masters, shards, trained = self._masters, self._shards, self._replaced.get(tensor, tensor)
        if isinstance(tensor, Average) and masters.keeps_masters:
            with untracked():
                return reconciled(tensor.master.values, tensor.detach().cpu())
        values = (
            shards.full_tensor(tensor) if shards and tensor in shards.params else tensor.detach()
        )
        if not masters.keeps_masters or trained not in masters.low_precision:
            return values
        mine = {0: masters.values[trained]} if trained in masters.values else None
        found = gather_shards(self._world, mine, values.shape, masters.partition.degree)
        return reconciled(found[0], values.cpu()) if found else values

    def _load(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Let `load_state_dict` take full fp32 tensors, into the masters and the shards."""
        for name, parameter in model.named_parameters(prefix.rstrip("."), remove_duplicate=False):
            shards = self._shards if self._shards and parameter in self._shards.params else None
            value, shape = (
                state.get(name),
                (shards.params[parameter] if shards else parameter).shape,
            )
            is_full = isinstance(value, Tensor) and local_shard(value) is value
            if value is None or not is_full or value.shape != shape:
                continue  # torch loads it, or says what is wrong
            if value.dtype != parameter.dtype and not isinstance(parameter, Average):
                self._masters.load(parameter, value)
            if shards:
                state[name] = shards.to_dtensor(value.to(parameter.dtype))

    def close(self, *, orderly: bool) -> None:
        """Remove the hooks, and unshard the models unless the ranks are out of step.

        The masters stay, so `state_dict` still works.
        """
        sharded, self.sharded = self.sharded, None
        if sharded:
            sharded.close(orderly=orderly)
        self._release(self._averages)
        self._undo.close()

    def restore_fp32(self) -> None:
        """After `close`, give the models fp32 weights. With sharding, all ranks call this."""
        downcast, self._downcast = self._downcast, {}
        for parameter in downcast:
            retype(parameter, self._full_tensor(parameter).to(parameter.device, torch.float32))
