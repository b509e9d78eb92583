"""The parameters of one run: what its optimizers step on, and what its checkpoints hold."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rtx._comm import Communicator, RingEngine
from lightning_rtx._compat.hooks import RunHook
from lightning_rtx._compat.modules import map_tensors
from lightning_rtx._config import RTXConfig, changed
from lightning_rtx._health import Health
from lightning_rtx._params import building
from lightning_rtx._params.adapters import MixedWeights, small_adapters
from lightning_rtx._params.all_gather import AllGather
from lightning_rtx._params.averages import Average, watch_copies
from lightning_rtx._params.collecting import collect_rows, placeholder
from lightning_rtx._params.frozen import cutting
from lightning_rtx._params.layout import ShardingLayout
from lightning_rtx._params.low_precision import LowPrecisionWeights
from lightning_rtx._params.masters import Masters, reconciled
from lightning_rtx._params.modules import retype, untracked
from lightning_rtx._params.offload import check_offload
from lightning_rtx._params.optimizer_state import OptimizerStates
from lightning_rtx._params.optimizers import check_masters_supported, check_not_cut, check_shardable
from lightning_rtx._params.partition import OwnerPartition, RowPartition
from lightning_rtx._params.replicated import ReplicatedWeights
from lightning_rtx._params.shard import Shard, ShardGroup
from lightning_rtx._params.shard_lender import ShardLender
from lightning_rtx._params.sharded import ShardedModels, ignored_by_ddp
from lightning_rtx._params.sharded_tensor import ShardedTensor, become_whole, shard_of
from lightning_rtx._params.stepping import Stepper
from lightning_rtx._params.unsharding import Unsharder
from lightning_rtx._step.gradients import parameters_of

_CPU = torch.device("cpu")


class ParameterStore:
    """Keeps the fp32 masters and the shards of a run's parameters, and steps optimizers on them.

    Each model goes through `materialise`, `add_model`, DDP if it has one, and `distribute`.
    Optimizers come at any time. The tuner may replace `config` and `layout` until the first
    `distribute`.
    """

    def __init__(
        self,
        config: RTXConfig,
        layout: ShardingLayout,
        world: Communicator,
        health: Health,
        *,
        level: str,
        steps_in_fp32: bool,
    ) -> None:
        self.config, self.layout, self._health = config, layout, health
        self.sharded: ShardedModels | None = None
        """What runs in place of DDP in stages 2 and 3, from `distribute` until `close`."""
        self.replicated: ReplicatedWeights | None = None
        """What keeps the whole weights the same in stages 1 and 2."""
        self._world, self._level, self._steps_in_fp32 = world, level, steps_in_fp32
        self.masters = Masters(keeps_fp32=level == "o2", offloads=config.offload.enable)
        self._states, self._stepper = OptimizerStates(self.masters, world), Stepper(self.masters)
        self._half = LowPrecisionWeights(self.masters, level)
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """In the order in which all ranks admit them, each with the groups that were checked."""
        self._materialised: list[building.Materialised] = []
        self._lender: ShardLender | None = None
        self._exact_gather: AllGather | None = None
        self._distributed = 0
        self._undo = ExitStack()

    @property
    def steps_on_masters(self) -> bool:
        """Whether optimizers step on other tensors than those that they were given."""
        return self._steps_in_fp32 or self.moves_state

    @property
    def moves_state(self) -> bool:
        """Whether a card holds less than the whole state of the optimizers."""
        return bool(self.layout.stage) or self.masters.offloads

    @property
    def shards(self) -> int:
        """How many ranks hold one copy of the gradients between them."""
        partition = self.masters.partition
        return partition.degree if partition.splits_tensors else 1

    @property
    def gathers_weights(self) -> bool:
        """Whether a checkpoint's weights may need the rows of other ranks."""
        masters = self.masters
        return self.layout.stage == 3 or masters.keeps_fp32 or masters.sends_differences

    @property
    def has_full_fp32_gradients(self) -> bool:
        """Whether backward leaves each rank its own unsharded gradients, and none was downcast."""
        return not self._half.names and self.shards == 1

    @cached_property
    def _group(self) -> ShardGroup:
        return ShardGroup(self._world, self.layout.degree, self._health)

    # Setup

    @property
    def _shards_early(self) -> bool:
        config = self.config
        return self.layout.stage == 3 and not (config.tuning.enable or config.offload.frozen)

    def building(self, model: nn.Module) -> AbstractContextManager[None]:
        """The context in which a model adds its layers. All ranks enter it together."""
        return (
            building.sharding_new_modules(model, self._group)
            if self._shards_early
            else nullcontext()
        )

    def materialise(self, model: nn.Module) -> None:
        """In stage 3, give a model on the meta device values. Else make a sharded one whole."""
        if not self._shards_early:
            make_whole(model)
        elif building.has_meta_tensors(model):
            self._materialised.append(building.Materialised(model, self._group))

    def add_model(self, model: nn.Module, downcast: Mapping[Tensor, Tensor]) -> None:
        """`downcast` holds the model's low-precision parameters, with their former values."""
        self._half.add_model(model, downcast)
        self._undo.enter_context(watch_copies(model, downcast))
        if self._steps_in_fp32:
            self.masters.add_low_precision(downcast)
        if self._level != "o1" or self.layout.stage:
            self._undo.enter_context(
                model.register_load_state_dict_pre_hook(RunHook(self._load_masters))
            )

    def distribute(
        self,
        model: nn.Module,
        comm: Communicator,
        engine: RingEngine | None,
        device: torch.device,
        *,
        buckets_mb: Sequence[float],
        shares_buffers: bool,
        frozen: Sequence[Tensor] = (),
    ) -> None:
        """Give all ranks of `comm` the same masters, and shard. All ranks call this together.

        In stages 2 and 3, this also moves the model to `device`. The `frozen` parameters are those
        that are offloaded, or else the quantised ones of stage 3.
        """
        ignored, masters, number = ignored_by_ddp(model), self.masters, self._distributed
        shared: list[Tensor] = [p for p in model.parameters() if p not in ignored]
        masters.broadcast(shared, comm)
        if self.layout.stage and not number:
            assert engine is not None
            self._start_sharding(engine, device)
        cuts_frozen = frozen and not self.config.offload.frozen
        words = cutting.cut(frozen, self._group) if cuts_frozen else {}
        whole = set(small_adapters(model)) if self.layout.stage == 3 else set()
        if self.sharded:
            shared = self.sharded.add_model(
                model, number, buckets_mb, words, whole=whole, shares_buffers=shares_buffers
            )
        if self.sharded and self.sharded.unsharder:
            if whole:
                self._replicate_adapters(self.sharded.unsharder)
            shared += [each for stand_ins in words.values() for each in stand_ins]
            new = [p for p in shared if p not in whole and not masters.partition.is_sharded(p)]
            masters.partition.assign_owners(new)
            masters.keep_own_rows(new)
            while self._materialised:
                self.sharded.unsharder.expect_values(self._materialised.pop())
        if self.replicated:
            self.replicated.add_model(model, number)
        if self._lender:
            self._lender.add_parameters(shared)
        self._distributed += 1
        self._half.find_averages()
        if self.steps_on_masters:
            self._states.unadmitted.update(shared if self.layout.stage else model.parameters())
            for optimizer in self._optimizers:
                self._shard_optimizer(optimizer)

    def _start_sharding(self, engine: RingEngine, device: torch.device) -> None:
        config, layout = self.config.sharding, self.layout
        group, masters = self._group, self.masters
        firsts = range(0, self._world.size, layout.degree)
        is_limited = "segment_broadcast_MB" in changed(config)
        ring = engine.branch(
            [range(first, first + layout.degree) for first in firsts],
            "parameters",
            compression=config.param_compression,
            error_feedback=False,
            streams=max(engine.config.streams, config.param_comm_stream_num),
            buffer_size=max(1, int(config.segment_broadcast_MB * 2**18)) if is_limited else None,
        )
        if layout.stage == 1:
            masters.partition = OwnerPartition(group.rank, group.degree, config.partition_algor)
        else:
            masters.partition = RowPartition(group.rank, group.degree)
        gather, lender = (
            AllGather(ring, masters.partition, device),
            ShardLender(masters, group, self._health, device),
        )
        self._lender = self._stepper.lender = group.lender = lender
        self._health.set_lender(lender)
        if layout.stage > 1:
            self.sharded = ShardedModels(config, layout, engine, gather, group)
            self._stepper.weights = self.sharded.unsharder
            self._states.after_dealing = partial(self.sharded.follow_partition, masters.partition)
        if layout.stage < 3:
            masters.sends_differences = gather.is_lossy
            self.replicated = ReplicatedWeights(masters, gather, group, config)
            self._stepper.weights = self.replicated
            lender.wait_for_weights = self.replicated.wait_from_any_thread
        else:
            self._exact_gather = AllGather(ring, masters.partition, device, exact=True)

    def _replicate_adapters(self, unsharder: Unsharder) -> None:
        if self.replicated is None:
            assert self._exact_gather is not None
            config = self.config.sharding.model_copy(update={"enable_overlap": False})
            self.replicated = ReplicatedWeights(
                self.masters, self._exact_gather, self._group, config
            )
            self._stepper.weights = MixedWeights(unsharder, self.replicated)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer in self._optimizers:
            return
        self._optimizers[optimizer] = 0
        if self._steps_in_fp32:
            check_masters_supported(optimizer, f"amp.level={self._level!r}")
        if self.masters.offloads:
            check_masters_supported(optimizer, "offload.enable")
        if self.steps_on_masters:
            self._states.register_hooks(optimizer)
            self._stepper.wrap_methods(optimizer)
            if self._distributed:
                self._shard_optimizer(optimizer)

    def _shard_optimizer(self, optimizer: Optimizer) -> None:
        self._check_groups(optimizer)
        self._states.shard_state(
            optimizer, lambda: check_offload(optimizer, self.masters, self._world)
        )

    def _check_groups(self, optimizer: Optimizer) -> None:
        stage = self.layout.stage
        parameters = parameters_of(optimizer)
        if stage == 3 and self.replicated:
            is_cut = any(isinstance(p, ShardedTensor) and p.requires_grad for p in parameters)
            stage = 3 if is_cut else 2
        if stage and parameters:
            if check_shardable(optimizer, stage, self.masters.device_of(parameters[0])):
                check_not_cut(optimizer, self._is_cut_for_steps)
                self._states.needing_whole.add(optimizer)
            if self._lender:
                self._lender.add_optimizer(optimizer)
        self._optimizers[optimizer] = len(optimizer.param_groups)

    def _is_cut_for_steps(self, parameter: Tensor) -> bool:
        is_base = isinstance(parameter, ShardedTensor) and not parameter.requires_grad
        return self.masters.partition.is_cut(parameter) and not is_base

    # Steps

    def step(self, optimizer: Optimizer, run: Callable[[], Any], multiplier: float) -> Any:
        """Call `run`, which steps the optimizer, on the gradients times `multiplier`.

        The multiplier must be 1 unless the store `steps_on_masters`.
        """
        if not self.steps_on_masters:
            assert multiplier == 1
            return run()
        parameters = parameters_of(optimizer)
        if self._half.averages:
            self._half.remove_averages(p for p in parameters if p.grad is not None)
        if self._optimizers.get(optimizer) != len(optimizer.param_groups):
            self._check_groups(optimizer)
        self._states.shard_state(optimizer)
        self._states.drop_others(optimizer, parameters)
        return self._stepper.step(optimizer, run, multiplier)

    def wait(self) -> None:
        """Complete the all-gathers that the last step has left under way."""
        if self.replicated:
            self.replicated.wait()

    def end_step(self, *, keep: bool) -> None:
        """All ranks call this together. `keep` is false for a skipped step."""
        if self.sharded and keep:
            self.sharded.end_step()
        if self.config.offload.frozen:
            self._half.restore_edited()
        if self._half.names and keep and self._half.rounding.is_due():
            self.wait()
            stepped = {p for each in self._optimizers for p in parameters_of(each)}
            self._half.prevent_stalls(stepped)

    # Checkpoints

    def is_joint(self, subject: str) -> bool:
        """Return whether all ranks that hold shards have come to gather the same thing."""
        return self._lender is None or self._group.is_joint(subject)

    def state_dict(
        self, model: nn.Module, *, is_wanted: bool = True, is_joint: bool = True
    ) -> dict[str, Any]:
        """Return the model's whole tensors, from the masters if there are any.

        A rank that does not want the result gets placeholders for what the others hold.
        """
        self.wait()
        if not self.gathers_weights:
            with untracked():  # which gives plain tensors for averages
                return model.state_dict()
        state = model.state_dict(keep_vars=True)
        tensors = {id(value): value for value in state.values() if isinstance(value, Tensor)}
        device = _CPU if is_wanted else None
        exact = self._exact if is_joint else self._exact_alone
        full = {key: exact(tensor, device) for key, tensor in tensors.items()}  # ties stay
        state.update({name: full.get(id(value), value) for name, value in state.items()})
        return state

    def optimizer_state_dict(
        self, optimizer: Optimizer, *, is_wanted: bool, is_joint: bool
    ) -> dict[str, Any]:
        lender = None if is_joint else self._lender
        return self._states.whole(optimizer, is_wanted=is_wanted, lender=lender)

    def replicated_state_dict(self, *, is_wanted: bool) -> dict[str, Any]:
        """Return the weights that follow their masters by rounded differences, if any do."""
        if not (self.replicated and self.masters.sends_differences):
            return {}
        lender = None if self.is_joint("the replicated weights") else self._lender
        return self.replicated.state_dict(lender, is_wanted=is_wanted)

    def _exact_alone(self, tensor: Tensor, device: torch.device | None) -> Tensor:
        masters = self.masters
        has_masters = tensor in masters.mastered and masters.partition.is_sharded(tensor)
        if device is None and cutting.is_cut(tensor):
            return placeholder(tensor.shape, tensor.dtype)
        if not (has_masters or isinstance(tensor, ShardedTensor)):
            return self._exact(tensor, device)
        if device is None:
            return placeholder(tensor.shape, masters.dtype_of(tensor))
        assert self._lender is not None
        return self._lender.fetch_exact(tensor) if has_masters else shard_of(tensor).fetch(device)

    def _exact(self, tensor: Tensor, device: torch.device | None) -> Tensor:
        masters = self.masters
        if isinstance(tensor, Average) and masters.keeps_fp32:
            with untracked():
                return reconciled(tensor.master.values, tensor.detach().cpu()).clone()
        if cutting.is_cut(tensor):
            whole = tensor.detach().to("cpu", copy=True)
            return placeholder(tensor.shape, tensor.dtype) if device is None else whole
        if tensor not in masters.mastered:
            is_sharded = isinstance(tensor, ShardedTensor)
            return shard_of(tensor).gather(device) if is_sharded else tensor.detach()
        rows, dtype = masters.rows_of(tensor), masters.dtype_of(tensor)
        exact = None if rows is None else masters.exact(tensor, rows.cpu())
        if exact is not None and not masters.partition.is_sharded(tensor):
            return exact.to(dtype, copy=True)
        counts = masters.partition.row_counts(tensor)
        return collect_rows(self._world, exact, counts, tensor.shape, dtype, device)

    def _load_masters(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Let `load_state_dict` fill the masters, from tensors that the weights would round."""
        self.wait()
        for name, parameter in model.named_parameters(prefix.rstrip("."), remove_duplicate=False):
            value = state.get(name)
            if not isinstance(value, Tensor) or value.shape != parameter.shape:
                continue  # torch says what is wrong
            self._half.rounding.note_load(parameter)
            is_finer = value.dtype != parameter.dtype and not isinstance(parameter, Average)
            if is_finer or (self.masters.is_followed(parameter) and parameter.requires_grad):
                self.masters.set_master(parameter, value)

    def close(self, *, orderly: bool) -> None:
        """Remove the hooks, and unshard the models unless the ranks are out of step.

        The masters stay, so `state_dict` still works.
        """
        sharded, self.sharded = self.sharded, None
        self._health.release_lender()
        if self.replicated:
            self.replicated.close(orderly=orderly)
        if sharded:
            sharded.close(orderly=orderly)
        self._half.remove_averages(self._half.averages)
        self._undo.close()

    def restore_exact(self) -> None:
        """After `close`, give the models their exact weights. All ranks call this together."""
        masters, (downcast, self._half.names) = self.masters, (self._half.names, {})
        # A set's order differs between the ranks.
        followed = self.replicated.parameters if self.replicated else ()
        for parameter in dict.fromkeys(
            [*downcast, *(p for p in followed if p in masters.mastered)]
        ):
            dtype = torch.float32 if parameter in downcast else parameter.dtype
            if isinstance(parameter, ShardedTensor):
                shard, rows = shard_of(parameter), masters.rows_of(parameter)
                exact = shard.rows if rows is None else masters.exact(parameter, rows)
                exact = exact.to(dtype).view(shard.rows.shape)
                retype(parameter, ShardedTensor.of(Shard(exact, shard.shape, shard.group)))
            else:
                retype(parameter, self._exact(parameter, _CPU).to(parameter.device, dtype))
            masters.mastered.discard(parameter)
            masters.pop_master(parameter)


def make_whole(model: nn.Module) -> None:
    """Gather the parameters that an earlier run has left sharded. All ranks call this together."""
    for parameter in model.parameters():
        if isinstance(parameter, ShardedTensor):
            become_whole(parameter, shard_of(parameter).gather(parameter.device))


def gather_for_save(content: Any, *, is_wanted: bool) -> Any:
    """Replace each sharded tensor in nested containers by the whole one."""

    def whole(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor
        shard = shard_of(tensor)
        if shard not in found:
            found[shard] = shard.whole(_CPU if is_wanted else None)
        return found[shard]

    found: dict[Shard, Tensor] = {}
    gathered = map_tensors(whole, content)
    return gathered if found else content
