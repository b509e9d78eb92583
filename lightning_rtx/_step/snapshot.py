"""Copy or mark a model's buffers and frozen parameters, and tell later which have changed.

A model may have thousands. So a steady step of one optimizer handles them in a few calls.
"""

import functools
import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_rtx._compat import autograd
from lightning_rtx._compat.modules import own_tensors, without_torch_function
from lightning_rtx._step.gradients import alive, picked, stacked

_HOST_BYTES = 1 << 28
"""How much of the large tensors is copied to the host, now and then, to see if they change."""


@dataclass(eq=False)
class Slot:
    """A buffer or a frozen parameter by its place, since a module may replace the tensor."""

    module: weakref.ref[nn.Module]
    name: str
    owners: set[int]
    """The ids of the parameters of the nearest module, from its own outwards, that is trained."""
    is_copied: bool
    is_buffer: bool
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
        return _flags_among(vars(module)) if module is not None and self.has_flags else {}


class Saved(NamedTuple):
    """A tensor before a forward. Of one that is taken for constant, only a mark is kept."""

    tensor: Tensor
    values: Tensor | None
    mark: int | Tensor | None
    flags: dict[str, bool]


class _Kind(NamedTuple):
    """What the tensors that are copied in one call have in common."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Slots:
    """Sorts slots by how their tensors are saved. That holds until one of those changes in kind."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        self.all = [slot for slot in slots if slot.get() is not None]
        # TorchScript's modules keep their tensors in no dictionary.
        self._others = [s for s in self.all if isinstance(s.module(), torch.jit.ScriptModule)]
        self.listed = [s for s in self.all if not isinstance(s.module(), torch.jit.ScriptModule)]
        self._modules = [slot.module for slot in self.listed]
        self._names = [slot.name for slot in self.listed]
        self._are_buffers = [slot.is_buffer for slot in self.listed]
        self._copied: dict[_Kind, list[int]] = defaultdict(list)
        self._versioned: list[int] = []
        self._flagged = [place for place, slot in enumerate(self.listed) if slot.has_flags]
        tensors = own_tensors(alive(self._modules), self._are_buffers, self._names)
        self._types = list(map(type, tensors))
        for place, (slot, tensor) in enumerate(zip(self.listed, tensors, strict=True)):
            if slot.is_copied and _is_ordinary(tensor):
                self._copied[_Kind(tensor.shape, tensor.dtype, tensor.device)].append(place)
            elif not slot.is_copied and isinstance(tensor, nn.Parameter) and not slot.is_sharded:
                self._versioned.append(place)
            else:
                self._others.append(slot)
        for kind, places in list(self._copied.items()):
            if _copy(picked(tensors, places), kind) is None:  # a dtype that torch cannot stack
                self._others += picked(self.listed, self._copied.pop(kind))

    def snapshot(self, *, copies_large: bool) -> "Snapshot | None":
        """Give None if the slots must be sorted anew."""
        modules = alive(self._modules)
        if len(modules) < len(self._modules):
            return None
        tensors = own_tensors(modules, self._are_buffers, self._names)
        if list(map(type, tensors)) != self._types:
            return None
        others, versioned = self._others, self._versioned
        if copies_large:
            others, versioned = others + picked(self.listed, versioned), []
        copies = [_copy(picked(tensors, places), kind) for kind, places in self._copied.items()]
        with without_torch_function():
            versions = autograd.versions_of(picked(tensors, versioned))
        if any(each is None for each in copies):
            return None
        attributes = _booleans_of(picked(modules, self._flagged))
        return Snapshot(
            self,
            tensors,
            list(zip(self._copied.values(), copies, strict=True)),
            dict(zip(versioned, versions, strict=True)),
            dict(zip(self._flagged, attributes, strict=True)),
            _save_each(others, copies_large=copies_large),
        )

    def have_versions(self, tensors: Sequence[Tensor], versions: dict[int, int]) -> bool:
        """Whether the slots at these places still hold those tensors, with those versions."""
        modules = alive(picked(self._modules, versions))
        if len(modules) < len(versions):
            return False
        now = own_tensors(modules, itertools.repeat(False), picked(self._names, versions))
        with without_torch_function():
            is_same = all(map(operator.is_, now, picked(tensors, versions)))
            return is_same and autograd.versions_of(now) == list(versions.values())


@dataclass
class Snapshot:
    """What the slots held before a forward. Its integers are places in `slots.listed`."""

    slots: Slots
    tensors: list[Tensor]
    copies: list[tuple[list[int], Any]]
    versions: dict[int, int]
    attributes: dict[int, dict[str, Any]]
    others: dict[Slot, Saved]

    @functools.cached_property
    def saved(self) -> dict[Slot, Saved]:
        found = dict(self.others)
        values = (zip(places, copy.unbind(), strict=True) for places, copy in self.copies)
        for place, copy in itertools.chain(*values, dict.fromkeys(self.versions).items()):
            flags = _flags_among(self.attributes.get(place, {}))
            saved = Saved(self.tensors[place], copy, self.versions.get(place), flags)
            if not _is_trained(saved.tensor) or copy is not None:
                found[self.slots.listed[place]] = saved
        return found

    def suspects(self) -> dict[Slot, Saved]:
        """Give at least those that have no copy yet, and may have changed."""
        return self.others if self.slots.have_versions(self.tensors, self.versions) else self.saved


def _booleans_of(modules: list[nn.Module]) -> Iterator[dict[str, Any]]:
    """A copy of their other attributes could keep the last forward's activations alive."""
    attributes = list(map(vars, modules))
    are_booleans = map(map, itertools.repeat(bool.__instancecheck__), map(dict.values, attributes))
    return map(dict, map(itertools.compress, map(dict.items, attributes), are_booleans))


def _copy(tensors: list[Tensor], kind: _Kind) -> Tensor | None:
    """Stack the tensors, unless some are no longer of that kind, or are trained by now."""
    try:
        with torch.enable_grad(), autograd.without_autocast(), without_torch_function():
            if set(map(operator.attrgetter("shape"), tensors)) != {kind.shape}:
                return None
            copy = stacked(tensors)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # they differ in device, or torch cannot stack their dtype
        return None
    is_same = _is_ordinary(copy) and (copy.dtype, copy.device) == (kind.dtype, kind.device)
    return copy if is_same else None


def _save_each(slots: list[Slot], *, copies_large: bool) -> dict[Slot, Saved]:
    found = {slot: tensor for slot in slots if (tensor := slot.get()) is not None}
    groups: dict[object, dict[Slot, Tensor]] = defaultdict(dict)
    for slot, tensor in found.items():
        if slot.is_copied:
            groups[tensor.device, tensor.dtype][slot] = tensor.detach()
    values: dict[Slot, Tensor] = {}
    for group in groups.values():  # a few launches, where a network has hundreds of buffers
        copies = list(map(torch.empty_like, group.values()))
        autograd.foreach("copy_", copies, list(group.values()))
        values.update(zip(group, copies, strict=True))
    if copies_large:
        room = _HOST_BYTES
        large = [slot for slot in found if slot not in values]
        for slot in sorted(large, key=lambda slot: found[slot].nbytes):
            room -= found[slot].nbytes
            if room >= 0:
                values[slot] = found[slot].detach().to("cpu", copy=True)
    return {
        slot: Saved(tensor, values.get(slot), None if slot in values else _mark(slot), slot.flags())
        for slot, tensor in found.items()
    }


def _flags_among(attributes: dict[str, Any]) -> dict[str, bool]:
    return {k: v for k, v in attributes.items() if type(v) is bool and k != "training"}


def _is_ordinary(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.requires_grad:
        return False
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _is_trained(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def _mark(slot: Slot) -> int | Tensor:
    """Something cheap that an edit changes. DDP's broadcast changes the version of every buffer."""
    tensor = slot.get()
    assert tensor is not None
    if isinstance(tensor, nn.Parameter) or slot.is_sharded:
        return autograd.version_of(tensor)
    values = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()
    return values.sum(dtype=values.dtype).nan_to_num()


def has_changed(slot: Slot, saved: Saved, *, may_wait: bool = True) -> bool:
    now = saved.tensor
    if slot.get() is not now:
        return True
    if saved.values is not None:
        # A quantised parameter's own `to` would also move its scales, in place.
        return not torch.equal(now.detach().to(saved.values.device), saved.values)
    return (may_wait or isinstance(saved.mark, int)) and bool(_mark(slot) != saved.mark)
