"""A tensor of a card whose values are uploaded for each op, unless they are there already.

It has its true shape, dtype and device. Its views are offloaded too, and an edit is copied back.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rtx._compat.autograd import (
    argument_of,
    as_class,
    base_of,
    cast_op,
    is_dense,
    is_in_backward,
    swap_contents,
    without_dispatch,
    written_arguments,
)
from lightning_rtx._compat.distributed import can_count_uses, use_count
from lightning_rtx._compat.modules import map_tensors, outside_compiled_code
from lightning_rtx._errors import RTXError
from lightning_rtx._params.collecting import placeholder
from lightning_rtx._params.frozen.host import HostBytes, bytes_of
from lightning_rtx._params.frozen.storage import Block, Geometry, OffloadedStorage, download
from lightning_rtx._params.frozen.uploader import uploader_of
from lightning_rtx._params.modules import untracked
from lightning_rtx._params.sharded_tensor import set_data, whole_data

LEAST_BYTES = 4096
"""A smaller tensor stays on the card, where it costs less than its upload would."""
_KEY = "_lightning_rtx_storage"
_IS_DETACHED = "_lightning_rtx_is_detached"
"""It marks what `state_dict` gives, and views of that, which are saved and not computed with."""
_DATA: Any = Tensor.data
_aten = torch.ops.aten


def storage_of(tensor: Tensor) -> OffloadedStorage | None:
    return vars(tensor).get(_KEY) if isinstance(tensor, OffloadedTensor) else None


def _storage(tensor: Tensor) -> OffloadedStorage:
    return vars(tensor)[_KEY]


def _own_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: each for name, each in vars(tensor).items() if name not in (_KEY, _IS_DETACHED)}


class OffloadedTensor(Tensor):
    """A view of an offloaded weight. The weight itself also keeps its own class, as a base."""

    __torch_function__ = nn.Parameter.__torch_function__
    _ordinary_class: type[Tensor] = Tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(each, OffloadedTensor) for each in types):
            return NotImplemented  # the other class unwraps its tensors first
        return _dispatch(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        _assign(self, values)

    def untyped_storage(self) -> torch.UntypedStorage:
        """Libraries take weights at one address for tied, and the card's memory is reused.

        So outside its module, a weight shows memory of the host that no other has.
        """
        return self._memory(is_for_kernel=False)

    def data_ptr(self) -> int:
        """In a forward or a backward, it is the card's address, as a Triton kernel needs it."""
        is_in_forward = uploader_of(self.device).is_in_call and _IS_DETACHED not in vars(self)
        memory = self._memory(is_for_kernel=is_in_forward or is_in_backward())
        return memory.data_ptr() + int(self.storage_offset()) * self.itemsize

    def _memory(self, *, is_for_kernel: bool) -> torch.UntypedStorage:
        storage, uploader = _storage(self), uploader_of(self.device)
        if is_for_kernel or storage.stays or uploader.is_in_use(storage):
            uploader.fetch(storage)
            return storage.card.untyped_storage()
        if storage.host is None:
            uploader.replace(storage, uploader.on_host(storage))
        return uploader.on_host(storage).visible.untyped_storage()

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.clone().numpy(force=force)
        values.flags.writeable = False  # an edit could not reach the weight
        return values

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.clone().__dlpack__(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._ordinary(self.detach().clone()))

    def _ordinary(self, values: Tensor) -> Tensor:
        """Return a tensor of the original class, with these values and this one's attributes."""
        made = as_class(values, self._ordinary_class, self.requires_grad)
        vars(made).update(_own_attributes(self))
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved from host memory, and so loads as an ordinary tensor on the CPU."""
        storage = _storage(self)
        values = uploader_of(storage.device).on_host(storage).visible
        return self._ordinary(Geometry.of(self).over(values)).__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        made = as_class(_plain(self), type(self), self.requires_grad)
        vars(made).update(vars(self))
        return made

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """The copy is offloaded too, and shares the host's memory until one of them is edited."""
        storage, geometry = _storage(self), Geometry.of(self)
        uploader = uploader_of(storage.device)
        if (twin := memo.get(id(storage))) is None:
            twin = memo[id(storage)] = _new_storage(storage.nbytes, storage.device, Block())
            host = uploader.on_host(storage).for_another_weight()
        else:
            host = twin.host
            twin.allocate()
        with torch.inference_mode(False):
            made = memo[id(self)] = as_class(
                geometry.over(twin.card), type(self), self.requires_grad
            )
        uploader.add(twin, host)
        vars(made).update({_KEY: twin} | copy.deepcopy(_own_attributes(self), memo))
        return made


@functools.cache
def _class_for(ordinary: Any) -> type[OffloadedTensor]:
    """Libraries tell a quantised weight by its class, or by the name of that."""
    if ordinary is Tensor:
        return OffloadedTensor

    def to(self: OffloadedTensor, *args: Any, **kwargs: Any) -> Any:
        """A class's own method would wrap the result, which it can do only to a plain tensor."""
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        if empty.to(*args, **kwargs) is empty:
            return self
        is_for_host = empty.to(*args, **kwargs).is_cpu and not empty.is_cpu
        values = self.detach().cpu() if is_for_host else self.detach().clone()
        return self._ordinary(values).to(*args, **kwargs)

    members: dict[str, Any] = {
        "__module__": ordinary.__module__,
        "__new__": lambda _, *args, **kwargs: ordinary(*args, **kwargs),
        "__torch_function__": ordinary.__torch_function__,
        "_ordinary_class": ordinary,
    }
    if ordinary.to is not Tensor.to:
        members["to"] = to
    return type(ordinary)(ordinary.__name__, (OffloadedTensor, ordinary), members)


# Ops


@outside_compiled_code
def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with without_dispatch():
        return _run(func, args, kwargs)


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func in (_aten.detach.default, _aten.alias.default):
        alias = _view(func(*args), args[0])
        vars(alias)[_IS_DETACHED] = True
        return alias
    if func is cast_op() and _is_for_host(args[0], kwargs.get("device")):
        return _copy_to_host(args[0], kwargs)
    if func.overloadpacket in (_aten.set_, _aten.resize_, _aten.resize_as_):
        raise RTXError(
            f"{func.overloadpacket.__name__} cannot be used on a weight that offload.frozen holds "
            "in host memory. Assign a new tensor to its data."
        )
    tensors = _tensors_among([*args, *kwargs.values()])
    ours = [each for each in tensors if isinstance(each, OffloadedTensor)]
    others = (each.numel() for each in tensors if not isinstance(each, OffloadedTensor))
    storages = list(map(_storage, ours))
    uploader = uploader_of(storages[0].device)
    for storage in storages:
        if storage.device != storages[0].device:
            uploader_of(storage.device).fetch(storage)
    here = [storage for storage in storages if storage.device == storages[0].device]
    with uploader.running_op(here, max(others, default=0)):
        _note_edits(func, args, kwargs, storages)
        result = _call(func, args, kwargs, storages[0].device.type)
        if func is cast_op() and uploader.is_in_call and torch.is_grad_enabled():
            return _cast(result, args[0])
        if isinstance(result, Tensor):
            return _keep_offloaded(ours, result)
        return map_tensors(functools.partial(_keep_offloaded, ours), result)


def _note_edits(
    func: Any, args: Any, kwargs: dict[str, Any], storages: Sequence[OffloadedStorage]
) -> None:
    """A collective does not declare what it writes, and may write it after it has returned."""
    if func.namespace != "c10d":
        for storage in filter(None, map(storage_of, written_arguments(func, args, kwargs))):
            uploader_of(storage.device).before_edit(storage)
        return
    for storage in storages:
        uploader_of(storage.device).before_edit(storage)
        if argument_of(func, "async_op", args, kwargs) is not False:
            uploader_of(storage.device).keep_on_card(storage)


def _tensors_among(arguments: Sequence[Any]) -> list[Tensor]:
    """An op takes tensors and lists of them, so this need not be as slow as a pytree's walk."""
    found = []
    for each in arguments:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += _tensors_among(each)
    return found


def _call(func: Any, args: Any, kwargs: dict[str, Any], device_type: str) -> Any:
    """torch turns autocast off for us. A library's kernel in Python would have run under it."""
    if func.namespace == "aten":
        return func(*args, **kwargs)
    with torch.overrides.enable_reentrant_dispatch():
        was_enabled = torch.is_autocast_enabled(device_type)
    torch.set_autocast_enabled(device_type, was_enabled)
    try:
        return func(*args, **kwargs)
    finally:
        torch.set_autocast_enabled(device_type, False)


def _keep_offloaded(given: Sequence[Tensor], result: Tensor) -> Tensor:
    if type(result) is Tensor and result.layout == torch.strided:
        for tensor in given:
            if result.untyped_storage() is _storage(tensor).card.untyped_storage():
                return _view(result, tensor)
    return result


def _view(plain: Tensor, of: Tensor) -> Tensor:
    with torch.inference_mode(of.is_inference()):
        view = as_class(plain, OffloadedTensor, False)
    vars(view).update({name: vars(of)[name] for name in (_KEY, _IS_DETACHED) if name in vars(of)})
    return view


def _cast(result: Tensor, weight: Tensor) -> Tensor:
    """Autograd would keep autocast's copy of every weight. It is made again in backward instead."""
    source = _storage(weight)
    if source.stays or result.device != weight.device or result.nbytes < LEAST_BYTES:
        return result
    storage = OffloadedStorage(result.untyped_storage(), source.block)
    geometry, values = Geometry.of(result), _plain(weight)
    storage.source, storage.fill = source, lambda card: geometry.over(card).copy_(values)
    source.casts.add(storage)
    uploader_of(storage.device).add_cast(storage)
    cast = as_class(result, OffloadedTensor, False)
    vars(cast)[_KEY] = storage
    return cast


def _is_for_host(tensor: Tensor, device: torch.device | None) -> bool:
    return device is not None and device.type == "cpu" and not tensor.is_cpu


def _copy_to_host(tensor: Tensor, options: dict[str, Any]) -> Tensor:
    """The copy of a whole weight takes no memory, so all ranks can afford `model.cpu()`."""
    storage, geometry = _storage(tensor), Geometry.of(tensor)
    host = uploader_of(storage.device).on_host(storage)
    is_unchanged = options.get("dtype") in (None, tensor.dtype) and not options.get("pin_memory")
    if is_unchanged and tensor.is_contiguous() and tensor.nbytes == storage.nbytes:
        layout = options.get("memory_format") or torch.preserve_format
        return geometry.over(host.copy()).to(memory_format=layout)
    return cast_op()(geometry.over(host.values), **options | {"non_blocking": False})


def _plain(tensor: Tensor) -> Tensor:
    """Return an ordinary alias, which has values only while the storage is loaded."""
    with without_dispatch():
        return whole_data(tensor)


# Weights that come and go


def _new_storage(nbytes: int, device: torch.device, block: Block) -> OffloadedStorage:
    memory = torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()
    return OffloadedStorage(memory, block)


def offload(aliases: Sequence[Tensor], block: Block, values: Tensor | None = None) -> None:
    """Turn dense tensors of one storage into offloaded ones, in place.

    `values` are that storage's bytes, if the host has them already.
    """
    _patch_parameter()
    with untracked(), torch.inference_mode(False):
        device, geometries = aliases[0].device, list(map(Geometry.of, aliases))
        if values is None:
            values = download(bytes_of(aliases[0].untyped_storage()))
        for tensor in aliases:  # so that the card never holds it twice
            if not tensor.is_inference():
                set_data(tensor, torch.empty(0, dtype=tensor.dtype, device=device))
        storage = _new_storage(len(values), device, block)
        for tensor, geometry in zip(aliases, geometries, strict=True):
            _become(tensor, geometry.over(storage.card), _class_for(type(tensor)))
            vars(tensor)[_KEY] = storage
        uploader_of(device).add(storage, HostBytes(values))


def _become(tensor: Tensor, values: Tensor, kind: type[Tensor]) -> None:
    """Give a tensor another class and contents. A graph that holds it keeps the old ones."""
    is_offloaded = issubclass(kind, OffloadedTensor)
    old = as_class(values, OffloadedTensor if is_offloaded else Tensor, tensor.requires_grad)
    swap_contents(tensor, old)
    tensor.__class__ = kind
    vars(tensor).pop(_IS_DETACHED, None)
    if (storage := vars(tensor).pop(_KEY, None)) is None:
        old.__class__ = Tensor
    else:
        old.__class__ = OffloadedTensor
        vars(old)[_KEY] = storage


def become_ordinary(tensor: Tensor, values: Tensor) -> None:
    """Give an offloaded tensor its own class again, with these values."""
    assert isinstance(tensor, OffloadedTensor)
    with untracked(), torch.inference_mode(False):
        gradient = tensor.grad
        empty = placeholder(tensor.shape, tensor.dtype, tensor.device)
        _become(tensor, empty, tensor._ordinary_class)
        tensor.grad = gradient
        set_data(tensor, values)


def keep_on_card(tensor: Tensor) -> None:
    """Make an offloaded tensor an ordinary one of its card. Its views stay its views."""
    uploader_of(tensor.device).keep_on_card(_storage(tensor))
    become_ordinary(tensor, _plain(tensor))


def _assign(tensor: Tensor, values: Tensor) -> None:
    """Rebind `data`. As in torch, the tensor and `values` are aliases afterwards."""
    old, new = _storage(tensor), storage_of(values)
    if new is old and Geometry.of(values) == Geometry.of(tensor):
        return
    uploader = uploader_of(old.device)
    if uploader.is_in_call and uploader.undo is not None:
        uploader.undo.append(functools.partial(setattr, tensor, "data", tensor.data))
    if new is None and _can_be_taken(values, old.device):
        offload([values], old.block)
        new = _storage(values)
        new.edits = old.edits + (values.dtype == tensor.dtype)
    if new is None:
        become_ordinary(tensor, values)
    else:
        set_data(tensor, _plain(values))
        vars(tensor)[_KEY] = new


def _can_be_taken(values: Tensor, device: torch.device) -> bool:
    """Return whether it is a large tensor of that device, of which there is no other alias."""
    if values.device != device or not is_dense(values):
        return False
    if values.requires_grad or base_of(values) is not None or values.nbytes < LEAST_BYTES:
        return False
    # The tensor holds its storage, and so does the storage's Python object.
    return not can_count_uses() or use_count(values.untyped_storage()) <= 2


@functools.cache
def _patch_parameter() -> None:
    """torch has no hook for two ways in which a parameter takes another tensor's memory."""
    stock_new = nn.Parameter.__new__

    def new(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        """torch would refuse a tensor whose `detach` is of another class."""
        if not isinstance(data, OffloadedTensor):
            return stock_new(cls, data, requires_grad)
        made = as_class(_plain(data), _class_for(cls), requires_grad)
        vars(made)[_KEY] = _storage(data)
        return made

    def assign(parameter: Tensor, values: Tensor) -> None:
        """The parameter would be left with memory that has been freed."""
        if isinstance(values, OffloadedTensor):
            uploader_of(values.device).keep_on_card(_storage(values))
            values = _plain(values)
        _DATA.__set__(parameter, values)

    nn.Parameter.__new__ = staticmethod(new)  # type: ignore[method-assign]
    nn.Parameter.data = property(_DATA.__get__, assign)  # type: ignore[assignment]
