"""All transforms of a run, behind the few calls that every front end makes."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_rtx._comm.hook import Hierarchy
from lightning_rtx._comm.ring import Ring
from lightning_rtx._config import AmpConfig, RTXConfig, check
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.optimizers import check_masters_supported, check_shardable
from lightning_rtx._params.sharding import settings
from lightning_rtx._params.sharding.owners import Zero1Partition
from lightning_rtx._params.store import ParameterStore
from lightning_rtx._step import start
from lightning_rtx._step.gradients import parameters_of
from lightning_rtx._step.keeper import StepHooks
from lightning_rtx._step.scaler import LossScaler
from lightning_rtx._step.transaction import Transaction
from lightning_rtx._transforms import qat, recompute, scopes
from lightning_rtx._transforms.amp import Amp

if TYPE_CHECKING:
    from lightning_rtx._params.sharding.run import ShardedParameters


@dataclass(frozen=True)
class World:
    size: int = 1
    machine_size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009


class Transforms(StepHooks):
    """For each model, in this order: `convert`, the move to the card, DDP, and `distribute`.

    Where sharding `replaces_ddp`, `distribute` also makes the move. Optimizers come at any time.
    """

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self.config, self.world = RTXConfig(), World()
        self.amp = Amp(AmpConfig(), "32-true")
        self._forget()

    def _forget(self) -> None:
        self.weights = ParameterStore()
        self.shards, self.can_weigh_late = 1, True
        self._ranges = qat.Ranges()
        self._models: list[weakref.ref[nn.Module]] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._sharded: ShardedParameters | None = None
        self._undo = ExitStack()
        self._spare_ring: Ring | None = None
        self._is_distributed = self._is_outdated = False

    @property
    def models(self) -> list[nn.Module]:
        return [model for each in self._models if (model := each()) is not None]

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for each in self._optimizers if (optimizer := each()) is not None]

    @property
    def stage(self) -> int:
        return settings.stage_of(self.config, self.world.size)

    @property
    def replaces_ddp(self) -> bool:
        return self.stage > 1

    def start(self, config: RTXConfig, world: World) -> None:
        """Refuse what cannot work. The last run's models can go on until a new one comes."""
        for section in (config.recompute, config.sharding, config.qat, config.tuning):
            check(section)
        settings.check(config, world.size, world.machine_size)
        if config.tuning.enable and not config.ring.enable:
            raise ConfigError("tuning times the ring's settings, so it needs ring.enable.")
        if (
            config.ring.error_feedback
            and self.amp.level != "o1"
            and self.amp.dtype == torch.float16
        ):
            raise ConfigError(
                f"ring.error_feedback cannot be used with amp.level={self.amp.level!r} in float16, "
                "where the residuals would round to zero. Use bfloat16, or the level 'o1'."
            )
        self.config, self.world, self._is_outdated = config, world, True

    def convert(self, model: nn.Module, others: Sequence[nn.Module] = ()) -> None:
        """`others` are models of the run that are still to come."""
        if self._is_outdated:
            self._forget()
        if model in self.models:
            return
        others = [other for other in (*self.models, *others) if other is not model]
        self._models.append(weakref.ref(model))
        self.quantize(model)
        if self.config.qat.enable:
            self._ranges.watch(model)
        if self.config.recompute.enable:
            self._undo.enter_context(recompute.apply(model, self.config.recompute, others))
        halved = self.amp.apply(model, others, self._undo)
        self.weights.add_low_precision(halved, self.amp.level, in_fp32=self.amp.steps_in_fp32)
        self.can_weigh_late &= not halved
        if self.amp.level == "o2" or self.stage:
            self._undo.enter_context(self.weights.watch_loads(model))

    def quantize(self, model: nn.Module) -> None:
        if self.config.qat.enable:
            qat.apply(model, self.config.qat)

    def distribute(
        self, model: nn.Module, wrapper: nn.Module, ring: Ring | None, ddp_kwargs: Mapping[str, Any]
    ) -> None:
        """`wrapper` is DDP around the model, if there is one."""
        world, sharding = self.world, self.config.sharding
        local_size = settings.hierarchy_size(self.config, world.size, world.machine_size)
        if (self.stage or local_size < world.size) and ddp_kwargs.get("process_group") is not None:
            raise ConfigError("sharding spans all ranks, so DDP cannot be given a process_group.")
        if comm := self._transaction.find_comm():
            self.weights.share_masters(model, comm)
        if ring is not None and isinstance(wrapper, DistributedDataParallel):
            hierarchy = (
                Hierarchy(local_size, sharding.grad_comm_stream_num)
                if local_size < world.size
                else None
            )
            ring._attach(wrapper, hierarchy)
        if self.stage:
            self._shard(model, ring, local_size, ddp_kwargs)
        self._is_distributed = True
        if self.steps_on_masters:
            self.weights.master_params.newcomers.update(model.parameters())
            for optimizer in self.optimizers:
                self._admit(optimizer)

    def _shard(
        self, model: nn.Module, ring: Ring | None, local_size: int, ddp_kwargs: Mapping[str, Any]
    ) -> None:
        config, world, master_params = self.config, self.world, self.weights.master_params
        if ring is None:  # only its groups are needed
            ring = self._spare_ring = self._spare_ring or start.ring_for(config, None)
        degree = settings.degree_of(config, world.size)
        groups = [range(first, first + degree) for first in range(0, world.size, degree)]
        group = ring._engine.branch(groups, "parameters").comm
        if not self.replaces_ddp:
            if master_params.partition.degree == 1:
                master_params.partition = Zero1Partition(group, config.sharding)
            return
        from lightning_rtx._params.sharding.run import (
            ShardedParameters,  # DTensor is slow to import
        )

        run = self._sharded = self._sharded or ShardedParameters(
            config, ring._engine, group, local_size, world.device
        )
        master_params.partition, self.shards, self.can_weigh_late = run.rows, degree, False
        bucket_mb = start.ddp_arguments(config, ddp_kwargs, model).get("bucket_cap_mb") or 25
        shares = ddp_kwargs.get("broadcast_buffers") is not False
        self.weights.add_shards(
            run.rows, run.add(model, bucket_mb, self._undo, shares_buffers=shares)
        )

    @property
    def steps_on_masters(self) -> bool:
        return self.amp.steps_in_fp32 or bool(self.stage)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if self._is_outdated and not any(self._holds(m, optimizer) for m in self.models):
            self._forget()
        if optimizer in self.optimizers:
            return
        self._optimizers.append(weakref.ref(optimizer))
        if self.amp.steps_in_fp32:
            check_masters_supported(optimizer, f"amp.level={self.amp.level!r}")
        if self.steps_on_masters:
            self.weights.master_params.watch_state(optimizer)
            if self._is_distributed:
                self._admit(optimizer)

    def _holds(self, model: nn.Module, optimizer: Optimizer) -> bool:
        return not set(model.parameters()).isdisjoint(parameters_of(optimizer))

    def _admit(self, optimizer: Optimizer) -> None:
        if self.stage:
            in_pieces = self.stage == 1 and self.config.sharding.enable_overlap
            check_shardable(optimizer, self.stage, in_pieces=in_pieces)
        self.weights.master_params.replace(optimizer, self.weights.replaced)
        self.weights.master_params.admit(optimizer)

    def casting(
        self, autocast: AbstractContextManager[Any], device_type: str
    ) -> AbstractContextManager[Any]:
        """What a front end enters in place of its own `autocast`."""
        casts = self.amp.casts
        if casts is None:
            return autocast
        return _both(nullcontext() if self.amp.is_guarded else autocast, casts.acting(device_type))

    def cast_calls(self, model: nn.Module) -> None:
        """For a front end that has no context of its own around a forward."""
        if self.amp.casts is not None:
            device_type = self.world.device.type
            self._undo.enter_context(
                scopes.around(model, lambda _: self.casting(nullcontext(), device_type))
            )

    def calling(self, model: nn.Module) -> AbstractContextManager[None]:
        """Around a method of the model that is not its `forward`."""
        return self._sharded.calls.calling(model) if self._sharded else nullcontext()

    def finish(self, *, orderly: bool) -> None:
        """Leave the models whole, unless the ranks are out of step. The masters stay."""
        sharded, self._sharded = self._sharded, None
        if sharded and orderly:
            sharded.comm_scheduler.unsharded.clear()
            sharded.rows.unshard()
        self._undo.close()
        if self._spare_ring:
            self._spare_ring._engine.close(orderly=orderly)

    def release(self) -> None:
        """After `finish`: give the models their fp32 weights back, and let go of them."""
        self.weights.make_fp32()
        self._forget()

    # What follows is the transaction's side.

    def barrier(self) -> None:
        if self._sharded:
            if not self._optimizers:
                warnings.warn(
                    "Sharding has replaced the model's parameters, and knows no optimizer. One "
                    "that was made earlier and not prepared trains nothing.",
                    stacklevel=1,
                )
            self._sharded.comm_scheduler.barrier()

    def backward(self, *, is_empty: bool) -> AbstractContextManager[None]:
        return _both(
            self._sharded.comm_scheduler.backward(is_empty=is_empty)
            if self._sharded
            else nullcontext(),
            self.amp.casts.acting() if self.amp.casts else nullcontext(),
        )

    def end_micro_batch(self, *, keep: bool) -> None:
        self._ranges.end_micro_batch(keep=keep)

    def upcast(self, parameters: Sequence[Tensor]) -> None:
        self.weights.master_params.upcast(parameters)

    def downcast(self, parameters: Sequence[Tensor]) -> None:
        self.weights.master_params.downcast(parameters)

    def step(self, optimizer: Optimizer, run: Callable[[], Any], multiplier: float) -> Any:
        with self.amp.casts.paused() if self.amp.casts else nullcontext():
            return (
                self.weights.master_params.step(optimizer, run, multiplier)
                if self.steps_on_masters
                else run()
            )

    def end_step(self, *, keep: bool) -> None:
        if self.config.qat.enable:
            self._ranges.end_step(self._transaction.find_comm(), keep=keep)
        if self._sharded and keep:
            self._sharded.end_step()


def transforms_of(scaler: LossScaler) -> Transforms:
    transaction = scaler._transaction
    if not isinstance(transaction.keeper, Transforms):
        transaction.keeper = Transforms(transaction)
    return transaction.keeper


@contextlib.contextmanager
def _both(outer: AbstractContextManager[Any], inner: AbstractContextManager[Any]) -> Iterator[None]:
    with outer, inner:
        yield
