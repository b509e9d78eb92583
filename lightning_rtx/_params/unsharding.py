"""Stage 3: a module's parameters are whole while it is being called, and sharded otherwise."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_rtx._comm.plan import Plan
from lightning_rtx._compat.autograd import base_of, is_in_backward, version_of
from lightning_rtx._compat.modules import parameter_dict
from lightning_rtx._config import ShardingConfig
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.all_gather import AllGather, Packing
from lightning_rtx._params.building import Materialised
from lightning_rtx._params.comm_scheduler import CommScheduler
from lightning_rtx._params.modules import (
    Slot,
    add_scope,
    own_parameters,
    repeated_blocks,
    swapped_in,
    untracked,
)
from lightning_rtx._params.partition import buckets_of
from lightning_rtx._params.shard import Shard, ShardGroup
from lightning_rtx._params.sharded_tensor import (
    ShardedParameter,
    ShardedTensor,
    UnshardedParameter,
    become_sharded,
    become_whole,
    set_data,
    shard_of,
    whole_data,
)

_BUCKETS, _MOST_FUSED = 8, 1 << 20
_CPU = torch.device("cpu")


@dataclass(eq=False)
class _Unit:
    """A block's parameters, or some of those that lie outside the blocks or in several."""

    parameters: Sequence[Any]
    is_root: bool = False
    bucket: int = -1
    is_open: bool = False


class _Member:
    """One parameter's place in the run. Its shard calls this."""

    def __init__(self, unsharder: "Unsharder", parameter: Tensor, unit: _Unit) -> None:
        self.parameter, self.unit, self._unsharder = parameter, unit, unsharder
        self.empty = whole_data(parameter)

    def fetch(self, _: Shard) -> Tensor | None:
        is_in_pass = self._unsharder.depth or is_in_backward()
        return self._unsharder.fetch(self.unit.bucket)[self.parameter] if is_in_pass else None

    def on_edit(self, _: Shard) -> None:
        self._unsharder.outdate(self.unit.bucket)

    def on_move(self) -> None:
        self._unsharder.has_moved = True


class Unsharder:
    """Gathers each block for its forward, and again for its backward.

    The parameters outside the blocks are gathered once in a pass. Autograd holds those themselves,
    so their values stay in place, out of the script's sight, until they are stepped.
    """

    def __init__(
        self, config: ShardingConfig, scheduler: CommScheduler, gather: AllGather, group: ShardGroup
    ) -> None:
        self.depth = 0
        """How many calls of the models' modules are under way."""
        self.has_moved = False
        """Whether the script has converted a parameter, as it may for a save after training."""
        self._is_evaluating = self._is_alone = False
        self._config, self._scheduler, self._gather, self._group = config, scheduler, gather, group
        self._members: dict[Tensor, _Member] = {}
        self._slots: dict[Tensor, list[Slot]] = {}
        self._buckets: list[list[Tensor]] = []
        self._roots: set[int] = set()
        self._needs: dict[nn.Module, list[_Unit]] = {}
        self._held: dict[int, dict[Tensor, Tensor]] = {}
        self._hooks = ExitStack()
        self._unchecked: list[Materialised] = []
        self._stays_sharded: set[Tensor] = set()
        """The parameters that have never been whole, and are not made so when the run ends."""

    @property
    def has_evaluated(self) -> bool:
        """Whether the latest call of a model is over, and was one of an evaluation."""
        return self._is_evaluating and not self.depth

    def add_model(
        self, model: nn.Module, parameters: Sequence[Tensor], words: Mapping[Tensor, list[Tensor]]
    ) -> None:
        """Shard the first rank's values. Only this rank's rows go to the card.

        `words` has, for each quantised parameter, the sharded ones that are gathered in its place.
        """
        new = [parameter for parameter in parameters if parameter not in self._members]
        for parameter in new:
            if isinstance(parameter, ShardedTensor):
                shard = shard_of(parameter)
            else:
                shard = self._group.cut(self._group.of_first_rank(parameter))
            parameter.grad, rows = None, shard.rows.to(self._gather.device)
            become_sharded(parameter, Shard(rows, shard.shape, self._group, edits=shard.edits))
        for module in model.modules():
            for name, parameter in parameter_dict(module).items():
                self._slots.setdefault(parameter, []).append((parameter_dict(module), name))
        self._add_units(model, {parameter: [parameter] for parameter in new} | dict(words))

    def expect_values(self, made: Materialised) -> None:
        """A checkpoint may still fill these parameters, until the first call of a module."""
        self._unchecked.append(made)
        self._stays_sharded.update(made.parameters)

    def _add_units(self, model: nn.Module, gathered: Mapping[Tensor, list[Tensor]]) -> None:
        """Group the parameters into units, and hook each module that needs some of them."""
        blocks = repeated_blocks(model, layers=True)
        owned = own_parameters(model, blocks, [p for p in gathered if gathered[p]]).values()
        units = [_Unit([each for p in own for each in gathered[p]]) for own in owned]
        placed = {parameter for own in owned for parameter in own}
        left = [each for p in gathered if p not in placed for each in gathered[p]]
        # Frozen ones are apart, since their memory is kept for as long as they do not change.
        for is_trained in (True, False):
            if own := [parameter for parameter in left if parameter.requires_grad is is_trained]:
                self._add_bucket([_Unit(own, is_root=True)])

        def numel(unit: _Unit) -> int:
            return sum(parameter.numel() for parameter in unit.parameters)

        total, given = sum(map(numel, units)), self._config.param_bucket_size_numel
        for run in buckets_of(
            units, numel, given if given > 1 else min(total // _BUCKETS, _MOST_FUSED)
        ):
            self._add_bucket(run)
        inside = {module for block in blocks for module in block.modules()}
        for module in model.modules():
            held = (each for p in module.parameters() for each in gathered.get(p, [p]))
            found = (self._members[each].unit for each in held if each in self._members)
            needs = dict.fromkeys(unit for unit in found if module in inside or unit.is_root)
            if needs or module is model:
                self._needs[module] = list(needs)
                self._hooks.enter_context(add_scope(module, self.calling))

    def _add_bucket(self, units: Sequence[_Unit]) -> None:
        self._buckets.append([parameter for unit in units for parameter in unit.parameters])
        for unit in units:
            unit.bucket = self._scheduler.buckets
            if unit.is_root:
                self._roots.add(unit.bucket)
            for parameter in unit.parameters:
                member = self._members[parameter] = _Member(self, parameter, unit)
                shard_of(parameter).owner = member
        self._scheduler.buckets += 1

    # Transfers

    def start_gather(self, bucket: int) -> Callable[[], dict[Tensor, Tensor]]:
        weights: dict[Tensor, Tensor] = {}
        buffers = []
        with torch.inference_mode(False):  # what validation has gathered, training may use
            for packing in self._gather.packings(self._buckets[bucket]):
                flat, views = self._with_own_rows(packing)
                buffers.append((packing.plan, flat))
                weights |= views

        def task(exchange: Callable[[Plan, Tensor], None]) -> None:
            for plan, flat in buffers:
                exchange(plan, flat)

        wait = self._gather.start(task)
        return lambda: wait() or weights

    def _with_own_rows(self, packing: Packing) -> tuple[Tensor, dict[Tensor, Tensor]]:
        flat = packing.empty(self._gather.device)
        views = packing.views(flat)
        for parameter, view in views.items():
            self._group.rows_of(view).copy_(shard_of(parameter).rows)
        return flat, views

    def fetch(self, bucket: int) -> dict[Tensor, Tensor]:
        """Give a bucket's whole weights. Of the blocks' buckets, only the latest is kept."""
        if bucket not in self._held:
            self._held = {n: weights for n, weights in self._held.items() if n in self._roots}
            with untracked():
                self._held[bucket] = self._get_weights(bucket)
        return self._held[bucket]

    def _get_weights(self, bucket: int) -> dict[Tensor, Tensor]:
        if not self._is_alone:
            return self._scheduler.gather(bucket)()
        with torch.inference_mode(False):
            device = self._gather.device
            return {p: shard_of(p).fetch(device, keeps=True) for p in self._buckets[bucket]}

    def outdate(self, bucket: int) -> None:
        self._held.pop(bucket, None)
        self._scheduler.outdate(bucket)

    def end_pass(self) -> None:
        self._held, self._is_evaluating = {}, False

    # Calls

    @contextlib.contextmanager
    def calling(self, module: nn.Module) -> Iterator[None]:
        """Give a module its whole parameters, as for a method that is not its `forward`."""
        while self._unchecked:
            self._unchecked[-1].check_filled()
            self._unchecked.pop()
        if not self.depth:
            self._begin_call(module)
        self.depth += 1
        try:
            with ExitStack() as stack:
                for unit in self._needs.get(module, ()):
                    if not unit.is_open:
                        self._unshard(unit, stack)
                yield
        finally:
            self.depth -= 1
            if self._is_alone and not self.depth:
                self._held, self._is_alone = {}, False

    def _begin_call(self, module: nn.Module) -> None:
        """A call without gradients, outside any pass, may be this rank's alone."""
        if self.has_moved:
            raise ConfigError(
                "A sharded parameter cannot change its shape, dtype or device during the run. "
                "Change the model before it is set up, or use sharding.stage 1."
            )
        may_be_alone = not (torch.is_grad_enabled() or is_in_backward() or self._scheduler.is_begun)
        self._is_alone = may_be_alone and not self._group.is_joint("a call of the model")
        self._is_evaluating = not (torch.is_grad_enabled() or module.training or self._is_alone)

    def _unshard(self, unit: _Unit, stack: ExitStack) -> None:
        if unit.is_root and unit.bucket not in self._held:
            self._free(unit.parameters)
        weights, unit.is_open = self.fetch(unit.bucket), True
        for parameter in unit.parameters:
            parameter.__class__ = UnshardedParameter
            set_data(parameter, weights[parameter])
        stack.callback(self._reshard, unit, list(map(version_of, unit.parameters)))
        # Autocast would keep its copy of each weight until the whole forward is over.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if unit.is_root or torch.is_inference_mode_enabled():
            return
        if not _has_saved_tensors_hooks():
            stack.enter_context(self._regathering(unit, weights))
            return
        # Those of a checkpoint or of the user may keep the very tensor, which must then stay whole.
        aliases = {p: p.alias() for p in unit.parameters if p in self._slots}
        slots = [slot for parameter in aliases for slot in self._slots[parameter]]
        tensors = [alias for parameter, alias in aliases.items() for _ in self._slots[parameter]]
        stack.enter_context(swapped_in(slots, tensors))

    def _reshard(self, unit: _Unit, versions: Sequence[int]) -> None:
        edited = [
            parameter
            for parameter, version in zip(unit.parameters, versions, strict=True)
            if shard_of(parameter).is_exposed or version_of(parameter) != version
        ]
        if edited:
            self._keep_edits(unit, edited)
        unit.is_open = False
        for parameter in unit.parameters:
            parameter.__class__ = ShardedParameter
        if not unit.is_root:
            self._free(unit.parameters)

    def _keep_edits(self, unit: _Unit, edited: Sequence[Tensor]) -> None:
        """Copy back what a forward may have done to its weights, as by clamping them."""
        rounded: dict[Tensor, Tensor] = {}
        with untracked():
            for packing in self._gather.packings(self._buckets[unit.bucket]):
                if packing.plan.is_lossy and not self._is_alone:
                    flat, views = self._with_own_rows(packing)
                    packing.round_own_rows(flat)
                    rounded |= views
            for parameter in edited:
                shard, rows = shard_of(parameter), self._group.rows_of(whole_data(parameter))
                if parameter in rounded:  # only the change counts, or the shard would be rounded
                    shard.rows.add_(rows - self._group.rows_of(rounded[parameter]))
                else:
                    shard.rows.copy_(rows)
                shard.is_exposed = False
                held = self._held.get(unit.bucket, {}).get(parameter)
                if held is not None and not held.is_set_to(parameter):
                    held.copy_(parameter)
                shard.edits += 1
        self._scheduler.outdate(unit.bucket)

    def _free(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            set_data(parameter, self._members[parameter].empty)

    def _regathering(
        self, unit: _Unit, weights: Mapping[Tensor, Tensor]
    ) -> AbstractContextManager[Any]:
        """Keep autograd from saving these whole weights, so that they are freed after the call."""
        addresses = {p: weights[p].untyped_storage().data_ptr() for p in unit.parameters}

        def source_of(tensor: Tensor) -> Tensor | None:
            if type(tensor) not in (Tensor, UnshardedParameter) or tensor.layout != torch.strided:
                return None
            base = tensor if base_of(tensor) is None else base_of(tensor)
            node = base.grad_fn
            if node is not None and node.name() == "ToCopyBackward0":  # autocast's
                found: Any = getattr(node.next_functions[0][0], "variable", None)
                is_cast = found in addresses and base.is_contiguous()
                return found if is_cast and base.device == found.device else None
            is_view = addresses.get(base) == tensor.untyped_storage().data_ptr()
            return base if is_view and tensor.dtype == base.dtype else None

        def pack(tensor: Tensor) -> Any:
            if (source := source_of(tensor)) is None:
                return tensor.detach(), version_of(tensor)
            view = tensor.shape, tensor.stride(), tensor.storage_offset()
            return _SavedView(source, tensor.dtype, view), version_of(source)

        def unpack(packed: Any) -> Tensor:
            saved, version = packed
            tensor = saved.source if isinstance(saved, _SavedView) else saved
            if version_of(tensor) != version:  # under any hook, autograd leaves this check out
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a tensor of shape {list(tensor.shape)}."
                )
            if tensor is saved:
                return tensor
            return self.fetch(unit.bucket)[tensor].to(saved.dtype).as_strided(*saved.view)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    # What a `Stepper` calls

    def wait(self) -> None:
        """Do nothing, since each all-gather has copied the rows that it sends."""

    def buckets(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        stepped = [p for p in parameters if p.grad is not None]
        self.overwrite(stepped)
        return []

    def publish(self, bucket: Sequence[Tensor]) -> None:
        """Do nothing, since the next call gathers the new rows."""

    def end_step(self) -> None:
        """Do nothing, for the same reason."""

    def overwrite(self, parameters: Sequence[Tensor]) -> None:
        if changed := [
            p for p in parameters if isinstance(p, ShardedParameter) and p in self._members
        ]:
            self._free(changed)
            torch.autograd.graph.increment_version(changed)
            for parameter in changed:
                shard_of(parameter).note_edit()
                shard_of(parameter).script_edits = 0

    def close(self, *, orderly: bool) -> None:
        """Move the parameters to the CPU. Unless the ranks are out of step, make them whole."""
        self._hooks.close()
        self._held, members, self._members = {}, self._members, {}
        for parameter in members:
            if not isinstance(parameter, ShardedTensor):  # the script has moved it
                continue
            shard = shard_of(parameter)
            shard.owner, shard.rows = None, shard.rows.cpu() if orderly else shard.rows
            if orderly and parameter not in self._stays_sharded:
                become_whole(parameter, shard.gather(_CPU))
            else:
                become_sharded(parameter, shard)


class _SavedView(NamedTuple):
    """What autograd saves in place of a view of a whole parameter."""

    source: Tensor
    dtype: torch.dtype
    view: tuple[Any, ...]


def _has_saved_tensors_hooks() -> bool:
    """torch's one public sign of active hooks is that it refuses to disable them."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True
