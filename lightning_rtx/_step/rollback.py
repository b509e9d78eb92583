"""Take back what forward passes did to a model: running statistics, a VQ codebook and their like.

A forward may update any buffer or frozen parameter, and one that does so through `data` leaves no
trace. Small ones are therefore copied at every step. A large one is nearly always constant, so it
is copied only once it has been seen to change.
"""

import functools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lightning_rtx._compat import autograd
from lightning_rtx._compat.modules import buffer_dict, parameter_dict, without_torch_function

_SMALL_NUMEL = 1 << 16
_HOST_BYTES = 1 << 28
"""How much of the large tensors is copied to the host, now and then, to see if they change."""


@dataclass(eq=False)
class _Slot:
    """A buffer or a frozen parameter by its place, since a module may replace the tensor."""

    module: weakref.ref[nn.Module]
    name: str
    owners: set[int]
    """The ids of the parameters of the nearest module, from its own outwards, that is trained."""
    is_copied: bool
    holder: Callable[[nn.Module], dict[str, Any]]
    """It gives the module's dictionary of buffers or of parameters."""
    has_flags: bool

    def get(self) -> Tensor | None:
        """Return the tensor, or this rank's rows of it. Nothing here may gather a weight."""
        found = getattr(self.module(), self.name, None)
        # Not a quantised subclass, which computes in its own way.
        if not isinstance(found, Tensor) or autograd.has_own_dispatch(found) or _is_trained(found):
            return None
        return autograd.local_shard(found) if found.layout == torch.strided else None

    @property
    def is_sharded(self) -> bool:
        return getattr(self.module(), self.name, None) is not self.get()

    def flags(self) -> dict[str, bool]:
        """The module's own booleans, one of which may say that the tensor has been initialised."""
        module = self.module()
        if module is None or not self.has_flags:
            return {}
        return {k: v for k, v in vars(module).items() if type(v) is bool and k != "training"}


class _Saved(NamedTuple):
    """A tensor before a forward. Of one that is taken for constant, only a mark is kept."""

    tensor: Tensor
    values: Tensor | None
    mark: int | Tensor | None
    flags: dict[str, bool]


class _Packed(NamedTuple):
    """Ordinary tensors of one device and dtype, with their values end to end."""

    slots: list[_Slot]
    tensors: list[Tensor]
    shapes: list[torch.Size]
    values: Tensor


@dataclass
class _Snapshot:
    """A model may have thousands of small tensors. Only a restore looks at each of them."""

    packed: list[_Packed]
    flags: dict[_Slot, dict[str, bool]]
    others: dict[_Slot, _Saved]

    @functools.cached_property
    def saved(self) -> dict[_Slot, _Saved]:
        found = dict(self.others)
        for slots, tensors, shapes, values in self.packed:
            parts = values.split([shape.numel() for shape in shapes])
            for slot, tensor, shape, part in zip(slots, tensors, shapes, parts, strict=True):
                found[slot] = _Saved(tensor, part.view(shape), None, self.flags.get(slot, {}))
        return found


class EditLog(Protocol):
    """Sees each edit of the offloaded weights, so those need no copy on suspicion."""

    def record_edits(self) -> None: ...

    def take_edits(self) -> list[Callable[[], None]]:
        """Stop recording, and return the call that undoes each edit, in the order of the edits."""


@dataclass
class BufferSnapshot:
    """Holds the models' buffers as they were before the micro-batch, and before the step."""

    log: EditLog | None = None
    _undo: list[Callable[[], None]] = field(default_factory=list)
    _slots: list[_Slot] = field(default_factory=list)
    _before_forward: _Snapshot | None = None
    _after_any_step: _Snapshot | None = None
    _before_other_steps: dict[_Slot, _Saved] = field(default_factory=dict)
    """With several optimizers, the older values of the layers whose own has not stepped since."""
    _steps: int = 0

    def __bool__(self) -> bool:
        return bool(self._slots or self.log)

    def add_module(self, module: nn.Module, owners: set[int] | None = None) -> None:
        if owners is None or any(p.requires_grad for p in module.parameters()):
            owners = set(map(id, module.parameters()))
        has_flags = not type(module).__module__.startswith("torch.")
        held = [(buffer_dict, *each) for each in module.named_buffers(recurse=False)]
        held += [(parameter_dict, *each) for each in module.named_parameters(recurse=False)]
        for holder, name, tensor in held:
            if not (tensor.requires_grad or nn.parameter.is_lazy(tensor) or tensor.is_inference()):
                is_small = tensor.numel() <= _SMALL_NUMEL or name.startswith("running_")
                reference = weakref.ref(module)
                self._slots.append(_Slot(reference, name, owners, is_small, holder, has_flags))
        for child in module.children():
            self.add_module(child, owners)

    def remember(self) -> None:
        """Call this before a forward. Only the first call after a backward or a step copies."""
        if self.log:
            self.log.record_edits()
        if self._before_forward is None and self._slots:
            self._before_forward = self._take_snapshot()
            self._after_any_step = self._after_any_step or self._before_forward

    def end_micro_batch(self, *, keep: bool) -> None:
        edits = self.log.take_edits() if self.log else []
        if keep:
            self._undo += edits
        else:
            _undo(edits)
            if self._before_forward:
                _restore(self._before_forward.saved, is_spoiled=False)
        self._before_forward = None

    def end_step(
        self, stepped: Iterable[Tensor], others: Iterable[Tensor], *, keep: bool, nan_loss: bool
    ) -> None:
        """An optimizer answers for all layers but those of the `others`' parameters.

        A forward with a `nan_loss` has harmed every layer that it ran through, whoever owns it.
        """
        edits, self._undo = [*self._undo, *(self.log.take_edits() if self.log else ())], []
        if not keep:
            _undo(edits)
        if not self._slots:
            return
        latest, theirs = self._after_any_step, set(map(id, others))
        is_plain = keep and not (theirs or self._before_other_steps)
        own = {} if latest is None else dict(latest.others if is_plain else latest.saved)
        own, self._before_other_steps = own | self._before_other_steps, {}
        if theirs:
            mine = set(map(id, stepped))
            for slot in [s for s in own if s.owners & theirs and not s.owners & mine]:
                self._before_other_steps[slot] = own.pop(slot)
        for slot, saved in own.items():
            slot.is_copied = slot.is_copied or _has_changed(slot, saved, may_wait=False)
        if not keep:
            _restore((latest.saved if nan_loss and latest else {}) | own, is_spoiled=nan_loss)
        self._before_forward = self._after_any_step = None
        self._steps += keep

    def clear(self) -> None:
        """Forget the copies, when no step is under way that they could be restored for."""
        self._before_forward, self._after_any_step, self._before_other_steps = None, None, {}
        self._undo = []
        if self.log:
            self.log.take_edits()

    def put_saved_into(self, model: nn.Module, state_dict: dict[str, Tensor]) -> None:
        """Put the buffers as they were after the last step into the model's `state_dict`."""
        if self._after_any_step is None:
            return
        prefixes = {module: f"{name}." if name else "" for name, module in model.named_modules()}
        for slot, saved in self._after_any_step.saved.items():
            module = slot.module()
            if module in prefixes and saved.values is not None and not slot.is_sharded:
                key = prefixes[module] + slot.name
                if key in state_dict and _has_changed(slot, saved):
                    state_dict[key] = saved.values.clone()

    def _take_snapshot(self) -> _Snapshot:
        groups: dict[object, dict[_Slot, Tensor]] = defaultdict(dict)
        flags, rest = {}, []
        for slot in self._slots:
            module = slot.module()
            tensor: Any = None if module is None else slot.holder(module).get(slot.name)
            if slot.is_copied and _is_ordinary(tensor):
                groups[tensor.device, tensor.dtype][slot] = tensor
                if slot.has_flags:
                    flags[slot] = slot.flags()
            else:
                rest.append(slot)
        packed, others = list(map(_pack, groups.values())), self._save_each(rest)
        if gone := set(rest) - others.keys():
            self._slots = [slot for slot in self._slots if slot not in gone]
        return _Snapshot(packed, flags, others)

    def _save_each(self, slots: list[_Slot]) -> dict[_Slot, _Saved]:
        found = {slot: tensor for slot in slots if (tensor := slot.get()) is not None}
        groups: dict[object, dict[_Slot, Tensor]] = defaultdict(dict)
        for slot, tensor in found.items():
            if slot.is_copied:
                groups[tensor.device, tensor.dtype][slot] = tensor.detach()
        values: dict[_Slot, Tensor] = {}
        for group in groups.values():  # a few launches, where a network has hundreds of buffers
            copies = list(map(torch.empty_like, group.values()))
            autograd.foreach("copy_", copies, list(group.values()))
            values.update(zip(group, copies, strict=True))
        if self._steps in (0, 8, 64, 512, 4096):
            room = _HOST_BYTES
            large = [slot for slot in found if slot not in values]
            for slot in sorted(large, key=lambda slot: found[slot].nbytes):
                room -= found[slot].nbytes
                if room >= 0:
                    values[slot] = found[slot].detach().to("cpu", copy=True)
        return {
            slot: _Saved(
                tensor, values.get(slot), None if slot in values else _mark(slot), slot.flags()
            )
            for slot, tensor in found.items()
        }


def _is_ordinary(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.requires_grad:
        return False
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _pack(group: dict[_Slot, Tensor]) -> _Packed:
    tensors = list(group.values())
    with autograd.without_autocast(), without_torch_function():
        values = autograd.flattened(tensors) if len(tensors) > 1 else tensors[0].flatten().clone()
    return _Packed(list(group), tensors, [tensor.shape for tensor in tensors], values)


def _undo(edits: list[Callable[[], None]]) -> None:
    for undo in reversed(edits):
        undo()


def _is_trained(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def _mark(slot: _Slot) -> int | Tensor:
    """Something cheap that an edit changes. DDP's broadcast changes the version of every buffer."""
    tensor = slot.get()
    assert tensor is not None
    if isinstance(tensor, nn.Parameter) or slot.is_sharded:
        return autograd.version_of(tensor)
    values = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()
    return values.sum(dtype=values.dtype).nan_to_num()


def _has_changed(slot: _Slot, saved: _Saved, *, may_wait: bool = True) -> bool:
    now = saved.tensor
    if slot.get() is not now:
        return True
    if saved.values is not None:
        # A quantised parameter's own `to` would also move its scales, in place.
        return not torch.equal(now.detach().to(saved.values.device), saved.values)
    return (may_wait or isinstance(saved.mark, int)) and bool(_mark(slot) != saved.mark)


def _restore(snapshot: dict[_Slot, _Saved], *, is_spoiled: bool) -> None:
    for slot, saved in snapshot.items():
        now, module = slot.get(), slot.module()
        # A cache that has grown, or a tensor just initialised, goes with the module's own state.
        if now is None or now.shape != saved.tensor.shape:
            continue
        if slot.flags() != saved.flags and not is_spoiled:
            continue
        if saved.values is not None and saved.values.shape == now.shape:
            # Through `data`, because a graph that has saved the buffer may still be run.
            with torch.inference_mode(saved.tensor.is_inference()):
                saved.tensor.data.copy_(saved.values)
            if not slot.is_sharded:
                setattr(module, slot.name, saved.tensor)
            elif now is not saved.tensor:
                now.copy_(saved.values)
        elif saved.values is None and _has_changed(slot, saved):
            slot.is_copied = True
            warnings.warn(
                f"A skipped batch has changed {type(module).__name__}.{slot.name}, which had been "
                "constant and is too large to copy on suspicion. It could not be restored this "
                "time, and will be from now on.",
                stacklevel=1,
            )
