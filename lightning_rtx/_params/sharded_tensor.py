"""A tensor of which each rank holds some rows, and on which every operation is that of the whole.

It is a placeholder of the whole shape, so autograd and hooks treat a parameter as they did before.
An elementwise edit runs on this rank's rows, and a norm needs one number from each rank. Any other
operation gathers the tensor first. For a gradient, all ranks must come to it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rtx._compat.autograd import version_of
from lightning_rtx._compat.modules import map_tensors, tensors_in, without_subclass_dispatch
from lightning_rtx._errors import RTXError
from lightning_rtx._params.collecting import placeholder
from lightning_rtx._params.modules import untracked
from lightning_rtx._params.shard import Shard

_DATA: Any = Tensor.data
_KEY = "_lightning_rtx_shard"
_MAY_BE_SAVED = "_lightning_rtx_may_be_saved"
"""It marks a tensor such as `state_dict` gives. safetensors reads that through its address."""
_METADATA = frozenset(
    """__dir__ __hash__ __len__ _has_compatible_shallow_copy_type _is_view backward detach_ dim
    element_size empty_like full_like get_device grad has_names is_complex is_conj is_floating_point
    is_inference is_neg is_pinned is_same_size is_shared is_signed ndimension nelement new new_empty
    new_full new_ones new_tensor new_zeros numel ones_like rand_like randint_like randn_like
    register_hook register_post_accumulate_grad_hook requires_grad_ result_type retain_grad size
    storage_offset untyped_storage zeros_like""".split()  # noqa: SIM905
)
_VALUE_PROPERTIES = ("data", "T", "mT", "H", "mH", "real", "imag")
_CASTS = (
    "to",
    "cpu",
    "cuda",
    "contiguous",
    "type",
    "type_as",
    "float",
    "half",
    "bfloat16",
    "double",
)
_ELEMENTWISE = frozenset(
    """__iadd__ __idiv__ __imul__ __isub__ __itruediv__ abs_ add_ addcdiv_ addcmul_ clamp_
    clamp_max_ clamp_min_ clip_ copy_ div_ fill_ lerp_ masked_fill_ mul_ nan_to_num_ neg_ sign_
    sub_ zero_""".split()  # noqa: SIM905
)
_OVERWRITING = ("normal_", "uniform_", "kaiming_uniform_", "constant_")


def reads_only_metadata(func: Any) -> bool:
    """Whether a function that `__torch_function__` is given does not depend on any values."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(func.__self__, "__name__", "") not in _VALUE_PROPERTIES
    return name in _METADATA


def shard_of(tensor: Tensor) -> Shard:
    return vars(tensor)[_KEY]


def set_data(tensor: Tensor, values: Tensor) -> None:
    """Assign to `data` past any subclass."""
    with untracked():
        _DATA.__set__(tensor, values)


def whole_data(tensor: Tensor) -> Tensor:
    with untracked():
        return _DATA.__get__(tensor)


def become_sharded(tensor: Any, shard: Shard) -> None:
    """Turn a parameter into a sharded one in place, or give a sharded tensor other rows."""
    if isinstance(tensor, nn.Parameter):
        tensor.__class__ = ShardedParameter
    vars(tensor)[_KEY] = shard
    set_data(tensor, placeholder(shard.shape, shard.rows.dtype, shard.rows.device))


def become_whole(tensor: Any, values: Tensor) -> None:
    tensor.__class__ = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor
    del vars(tensor)[_KEY]
    set_data(tensor, values)


class ShardedTensor(Tensor):
    """A gradient in stages 2 and 3, or an alias of a parameter in stage 3."""

    @staticmethod
    def of(shard: Shard) -> "ShardedTensor":
        with untracked():
            tensor = placeholder(shard.shape, shard.rows.dtype, shard.rows.device).data
        tensor.__class__ = ShardedTensor
        vars(tensor)[_KEY] = shard
        return tensor  # type: ignore[return-value]

    @property
    def _local_tensor(self) -> Tensor:
        return shard_of(self).rows

    def full_tensor(self) -> Tensor:
        """A copy of the whole tensor, through which gradients flow."""
        return self.clone()

    def _plain(self) -> Tensor:
        values, ours = self.detach().clone(), (_KEY, _MAY_BE_SAVED)
        plain = nn.Parameter(values, False) if isinstance(self, nn.Parameter) else values
        vars(plain).update({name: value for name, value in vars(self).items() if name not in ours})
        return plain.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._plain())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"sharded tensor of shape {list(self.shape)} and {self.dtype}"

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if reads_only_metadata(func):
            with without_subclass_dispatch():
                return func(*args, **kwargs)
        if name == "__set__":
            return _assign(*args)
        name = func.__self__.__name__ if name == "__get__" else name
        op = name.removeprefix("_foreach_")
        if name.startswith("_foreach_") and hasattr(Tensor, op):
            rows = (
                [each[i] if isinstance(each, list | tuple) else each for each in args]
                for i in range(len(args[0]))
            )
            return [getattr(first, op)(*rest, **kwargs) for first, *rest in rows]
        with without_subclass_dispatch():
            result = _without_gathering(func, name, args, kwargs) if args else NotImplemented
            return _on_wholes(func, name, args, kwargs) if result is NotImplemented else result


class ShardedParameter(ShardedTensor, nn.Parameter):
    """The user's own parameter in stage 3, outside the calls of its module."""


class UnshardedParameter(nn.Parameter):
    """The same parameter while its module is being called, when it holds the whole values.

    It notes the use of `data`, since an edit through that leaves no other trace.
    """

    def full_tensor(self) -> Tensor:
        """Return a copy, so that a module's forward can treat its weights as it does outside."""
        return self.clone()

    @property
    def data(self) -> Tensor:
        shard_of(self).is_exposed = True
        return whole_data(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        shard_of(self).is_exposed = True
        set_data(self, values)

    def alias(self) -> Tensor:
        """A view that keeps these values after the call."""
        view = self.view_as(self)
        view.__class__ = UnshardedParameter  # compiled code takes no subclass but a parameter
        vars(view).update(vars(self))
        return view

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def _assign(tensor: Tensor, values: Tensor) -> None:
    """Rebind `data`. As in torch, aliases from before keep the old values."""
    if not isinstance(tensor, ShardedTensor):
        set_data(tensor, values.clone())
        return
    old = shard_of(tensor)
    if isinstance(values, ShardedTensor) and shard_of(values) is old:  # as in `Module.to`
        return
    is_alike = (values.shape, values.device) == (old.shape, old.rows.device)
    if old.owner and not (is_alike and values.dtype == old.rows.dtype):
        old.owner.on_move()
    if isinstance(values, ShardedTensor):
        new = replace(shard_of(values))
    elif is_alike:
        new = old.cut(values)
    else:
        become_whole(tensor, values)
        return
    is_cast = _is_cast_of(new, old)
    origin = new.origin if is_cast else old.origin
    new.origin, old.origin = origin and origin._replace(version=None), old.past_origin()
    new.owner, new.edits, new.script_edits, old.owner = old.owner, old.edits, old.script_edits, None
    become_sharded(tensor, new)
    if values.dtype == old.rows.dtype:
        new.note_script_edit()
    elif not is_cast:
        new.script_edits += 1


def _is_cast_of(new: Shard, old: Shard) -> bool:
    origin = old.past_origin()
    cast = origin and origin._replace(casts=(*origin.casts, new.rows.dtype))
    return cast is not None and (new.origin, new.script_edits) == (cast, old.script_edits)


def _without_gathering(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Give the result of an operation that needs no other rank's rows, else `NotImplemented`."""
    tensor, *rest = args
    if not isinstance(tensor, ShardedTensor):
        return (
            func(*args, **kwargs)
            if name in _CASTS and isinstance(tensor, Tensor)
            else NotImplemented
        )
    shard, needs_grad = shard_of(tensor), tensor.requires_grad and torch.is_grad_enabled()
    if name in ("data", "detach"):
        alias = ShardedTensor.of(shard)
        vars(alias)[_MAY_BE_SAVED] = name == "detach" and shard.origin is not None
        return alias
    if name == "data_ptr" and vars(tensor).pop(_MAY_BE_SAVED, False):
        become_whole(tensor, shard.whole(shard.rows.device))
        return tensor.data_ptr()
    if name in ("stride", "is_contiguous"):
        return func(torch.empty(shard.shape, device="meta"), *rest, **kwargs)
    if name in ("data_ptr", "storage", "set_", "resize_"):
        raise RTXError(
            f"A sharded tensor has no memory of its own for {name}. Use its full_tensor(), on all "
            "ranks, or the front end's get_state_dict."
        )
    if name in _CASTS:
        empty = shard.rows.new_empty(0)
        cast = func(empty, *map_tensors(Tensor.detach, rest), **kwargs)
        if cast is empty or not isinstance(cast, Tensor):
            return tensor if cast is empty else cast
        is_in_place = (cast.device, cast.dtype) == (empty.device, empty.dtype)
        if is_in_place and name == "to" and not kwargs.get("copy"):  # as a move to "cpu:0" is
            return tensor
        if cast.device == empty.device and cast.dtype != empty.dtype and not needs_grad:
            copy = ShardedTensor.of(shard.cast(cast.dtype))
            vars(copy)[_MAY_BE_SAVED] = shard.origin is not None
            return copy
    if name in _ELEMENTWISE:
        return _edit(func, name, args, kwargs)
    if name in ("norm", "linalg_vector_norm") and not needs_grad:
        return _norm(shard, rest, kwargs)
    return NotImplemented


def _edit(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    shard, others = shard_of(args[0]), tensors_in((args[1:], kwargs))
    sharded = (shard_of(each) for each in others if isinstance(each, ShardedTensor))
    if any((each.shape, each.counts) != (shard.shape, shard.counts) for each in sharded):
        return NotImplemented
    if any(isinstance(each, _GatheredView) for each in others):
        return NotImplemented

    def rows(tensor: Tensor) -> Tensor:
        if isinstance(tensor, ShardedTensor):
            return shard_of(tensor).rows
        return shard.rows_of(tensor.expand(shard.shape)) if tensor.dim() else tensor

    with torch.no_grad():
        func(*map_tensors(rows, args), **map_tensors(rows, kwargs))
    shard.note_script_edit()
    if shard.group.is_building and name == "copy_" and not isinstance(others[0], ShardedTensor):
        shard.loaded = others[0].expand(shard.shape) if shard.group.world.rank == 0 else None
    return args[0]


def _norm(shard: Shard, rest: list[Any], kwargs: dict[str, Any]) -> Any:
    order = rest[0] if rest else kwargs.get("p", kwargs.get("ord", 2))
    order = 2 if order in ("fro", None) else order
    options = [*rest[1:], *(kwargs[key] for key in kwargs.keys() - {"p", "ord", "dtype"})]
    if (
        isinstance(order, str)
        or order <= 0
        or any(o is not None and o is not False for o in options)
    ):
        return NotImplemented
    rows, group = shard.rows, shard.group
    if not shard.is_joint():
        return NotImplemented
    wide = torch.promote_types(rows.dtype, torch.float32)
    own = torch.linalg.vector_norm(rows if rows.numel() else rows.new_zeros(1), order, dtype=wide)
    found = group.world.all_gather_numbers(own.double().view(1), ())[: group.degree]
    norm = torch.linalg.vector_norm(torch.tensor(found, dtype=torch.float64, device="cpu"), order)
    return norm.to(rows.device, kwargs.get("dtype") or rows.dtype)


class _Whole:
    """A gathered copy of a sharded tensor. It follows the shard, and its edits go back there."""

    def __init__(self, shard: Shard, *, is_overwritten: bool) -> None:
        self.shard, self._is_overwritten = shard, is_overwritten
        if is_overwritten and shard.group.is_building:
            shard.group.require_all_ranks(shard.shape)
        self.values = shard.rows.new_empty(shard.shape) if is_overwritten else self._gather()
        self._remember_rows()

    def _gather(self) -> Tensor:
        shard = self.shard
        if shard.owner and (held := shard.owner.fetch(shard)) is not None:
            return held.detach().clone()
        return shard.whole(shard.rows.device)

    def _remember_rows(self) -> None:
        self._seen = self.shard.edits, version_of(self.shard.rows)
        self._rows = self.shard.rows_of(self.values).clone()

    def refresh(self) -> None:
        if self._seen != (self.shard.edits, version_of(self.shard.rows)):
            self.values.data.copy_(self._gather())
            self._remember_rows()

    @torch.no_grad()
    def write_back(self) -> None:
        """Copy only what has changed, since the weights of a forward may have been rounded."""
        shard, group = self.shard, self.shard.group
        rows = shard.rows_of(group.of_first_rank(self.values) if group.is_building else self.values)
        shard.rows.copy_(
            rows if self._is_overwritten else rows.where(rows != self._rows, shard.rows)
        )
        shard.note_script_edit()
        self._remember_rows()


class _GatheredView(Tensor):
    """A view of a gathered tensor, such as one row, which stays a view of the sharded one."""

    source: _Whole

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, _: Any) -> Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with without_subclass_dispatch():
            if reads_only_metadata(func):
                return func(*args, **kwargs)
            return _on_wholes(func, name if name == "numpy" else "", args, kwargs)


class _Gather(torch.autograd.Function):
    """Lets the gradient of a gathered copy reach the parameter."""

    @staticmethod
    def forward(_: Any, __: Tensor, whole: _Whole) -> Tensor:
        return whole.values.data

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def _on_wholes(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation on gathered copies."""
    wholes: dict[Shard, _Whole] = {}
    used: list[tuple[Tensor, Tensor, int, _Whole]] = []

    def gathered(given: Tensor) -> Tensor:
        if isinstance(given, _GatheredView):
            whole = given.source
            whole.refresh()
            values: Tensor = given
        elif isinstance(given, ShardedTensor):
            shard = shard_of(given)
            if shard not in wholes:
                with torch.inference_mode(False):  # whose tensors have no version
                    wholes[shard] = _Whole(shard, is_overwritten=name in _OVERWRITING)
            whole = wholes[shard]
            values = _Gather.apply(given, whole) if given.requires_grad else whole.values
        else:
            return given
        used.append((given, values, version_of(values), whole))
        return values

    def as_given(result: Tensor) -> Tensor:
        for given, values, _, whole in used:
            if result is values:
                return given
            if type(result) is Tensor and _shares_memory(result, whole.values):
                result.__class__ = _GatheredView
                result.source = whole  # type: ignore[attr-defined]
        return result

    result = func(*map_tensors(gathered, args), **map_tensors(gathered, kwargs))
    for whole in dict.fromkeys(w for _, values, seen, w in used if version_of(values) != seen):
        whole.write_back()
    if name in ("numpy", "__array__"):
        result.flags.writeable = False  # an edit could not reach the shard
    return map_tensors(as_given, result)


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    if first.layout != torch.strided or not first.numel():
        return False
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
