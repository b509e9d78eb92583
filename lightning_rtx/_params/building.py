"""Stage 3: shard a model while it gets its values, so that no rank ever holds all of them."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from lightning_rtx._compat.autograd import replace_meta, version_of
from lightning_rtx._compat.modules import buffer_dict, parameter_dict
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.collecting import placeholder
from lightning_rtx._params.modules import swapped_in
from lightning_rtx._params.shard import ShardGroup
from lightning_rtx._params.sharded_tensor import (
    ShardedTensor,
    become_sharded,
    become_whole,
    shard_of,
)

_RESETS = ("reset_parameters", "_reset_parameters")


@contextlib.contextmanager
def sharding_new_modules(model: nn.Module, group: ShardGroup) -> Iterator[None]:
    """Shard each finished module as it becomes part of another. All ranks build the same ones."""
    made: list[Any] = []

    def shard(_: nn.Module, __: str, module: nn.Module | None) -> None:
        if module is None:
            return
        for parameter in module.parameters():
            is_plain = type(parameter) is nn.Parameter and parameter.is_floating_point()
            if is_plain and not parameter.is_meta:
                group.require_all_ranks(parameter.shape)
                become_sharded(parameter, group.cut(group.of_first_rank(parameter)))
                made.append(parameter)

    with _building(group), register_module_module_registration_hook(shard):
        yield
    made = [parameter for parameter in made if isinstance(parameter, ShardedTensor)]
    _follow_first_rank(made, group)
    kept = set(model.parameters())
    for parameter in made:
        if parameter not in kept:  # it belongs to no model of the run
            become_whole(parameter, shard_of(parameter).gather(parameter.device))


def _follow_first_rank(parameters: Sequence[Tensor], group: ShardGroup) -> None:
    """A script may load weights on the first rank alone, and leave the rest to DDP's broadcast."""
    shards = list(map(shard_of, parameters))
    ranks = group.world.all_gather_object([(s.edits, s.loaded is not None) for s in shards])
    for shard, *states in zip(shards, *ranks, strict=True):
        loaded, shard.loaded = shard.loaded, None
        if states[0][1]:
            whole = shard.rows.new_empty(shard.shape)
            whole = group.of_first_rank(whole if loaded is None else whole.copy_(loaded))
            shard.rows.copy_(group.rows_of(whole))
        elif len({edits for edits, _ in states}) > 1:
            raise ConfigError(
                "configure_model edits a weight on some ranks only, but under sharding.stage 3 "
                "each holds some of its rows by then. Make the same edits on all ranks."
            )


@contextlib.contextmanager
def _building(group: ShardGroup) -> Iterator[None]:
    group.is_building = True
    try:
        yield
    finally:
        group.is_building = False


def has_meta_tensors(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


class Materialised:
    """Gives the tensors of a model on the meta device memory, and runs its initialisers."""

    def __init__(self, model: nn.Module, group: ShardGroup) -> None:
        self.parameters = [parameter for parameter in model.parameters() if parameter.is_meta]
        for parameter in self.parameters:
            empty = placeholder(parameter.shape, parameter.dtype)
            replace_meta(parameter, empty)
            become_sharded(parameter, group.cut(empty))
        made: dict[Tensor, Tensor] = {}
        for module in model.modules():
            for name, buffer in buffer_dict(module).items():
                if buffer is not None and buffer.is_meta:
                    empty = placeholder(buffer.shape, buffer.dtype).clone()
                    buffer_dict(module)[name] = made.setdefault(buffer, empty)
        versions = {buffer: version_of(buffer) for buffer in made.values()}
        with _building(group), torch.no_grad():
            self._initialise(model, {*self.parameters, *made.values()}, set(), None)
        self._model, self._buffers = model, []
        """The names of the buffers that no initialiser has set."""
        for name, buffer in model.named_buffers():
            if buffer in versions and not buffer.is_floating_point():
                if version_of(buffer) == versions[buffer]:
                    self._buffers.append(name)
                    buffer.fill_(_mark(buffer))
            elif buffer in versions:
                self._buffers.append(name)

    def _initialise(
        self,
        module: nn.Module,
        new: set[Tensor],
        done: set[Any],
        inherited: Callable[..., Any] | None,
    ) -> None:
        """Go from the inside out, as construction does. Of tied weights, the first counts."""
        each_module = getattr(module, "_init_weights", inherited)  # as in transformers and nanoGPT
        each_module = each_module if _takes(each_module, 1) else inherited
        done.add(module)
        earlier = {p for p in module.parameters(recurse=False) if p in done}
        done.update(module.parameters(recurse=False))
        for child in module.children():
            if child not in done:
                self._initialise(child, new, done, each_module)
        calls = [call for name in _RESETS if _takes(call := getattr(module, name, None), 0)][:1]
        init_weights = getattr(module, "init_weights", None)
        if each_module:
            calls.append(lambda: each_module(module))
        elif _takes(init_weights, 0):
            calls.append(init_weights)
        if not calls:
            return
        held = {
            (id(owner), name): (owner, name, tensor)
            for part in module.modules()
            for owner in (parameter_dict(part), buffer_dict(part))
            for name, tensor in owner.items()
            if tensor is not None
        }.values()
        if any(tensor in new for *_, tensor in held):
            # An initialiser must not touch what has its values already.
            kept = [each for each in held if each[2] in earlier or each[2] not in new]
            with swapped_in([each[:2] for each in kept], [_scratch(each[2]) for each in kept]):
                for call in calls:
                    call()  # type: ignore[misc]

    def check_filled(self) -> None:
        """Raise if neither an initialiser nor a checkpoint has given a tensor its values."""
        empty = {p for p in self.parameters if not shard_of(p).edits}
        names = [name for name, parameter in self._model.named_parameters() if parameter in empty]
        for name, buffer in ((name, self._model.get_buffer(name)) for name in self._buffers):
            is_unset = buffer.isnan() if buffer.is_floating_point() else buffer == _mark(buffer)
            if buffer.numel() and is_unset.all():
                names.append(name)
        if names:
            raise ConfigError(
                f"'{names[0]}' was built on the meta device, and has no values. Set it in a method "
                "reset_parameters of its module, or load a checkpoint after the model is set up."
            )


def _mark(buffer: Tensor) -> int:
    """What stands for NaN in a type that has none."""
    return 0 if buffer.dtype == torch.bool else torch.iinfo(buffer.dtype).max


def _scratch(tensor: Tensor) -> Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _takes(function: Any, count: int) -> bool:
    """Whether it can be called with so many positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True
