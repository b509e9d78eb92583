"""Move a model's weights to host memory, group them into blocks, and follow its calls."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rtx._compat.autograd import is_dense, is_in_a_graph
from lightning_rtx._compat.modules import convert_own_tensors
from lightning_rtx._params.averages import Average
from lightning_rtx._params.frozen import tensor as offloaded
from lightning_rtx._params.frozen.host import bytes_of
from lightning_rtx._params.frozen.storage import Block, Geometry, OffloadedStorage
from lightning_rtx._params.frozen.tensor import LEAST_BYTES, OffloadedTensor, storage_of
from lightning_rtx._params.frozen.uploader import uploader_of
from lightning_rtx._params.modules import add_scope, own_parameters, repeated_blocks, untracked
from lightning_rtx._params.sharded_tensor import ShardedTensor, UnshardedParameter, whole_data
from lightning_rtx._step.gradients import have_same_bits

Choice = Callable[[Tensor], bool]
"""Says whether a parameter is to leave the card."""
_DEPTH, _LARGEST_SHARE = 5, 8
_NOT_PARTS = nn.Module, Optimizer, ModuleType, OffloadedStorage

_trained = weakref.WeakValueDictionary[int, set[Tensor]]()
_blocks = weakref.WeakKeyDictionary[nn.Module, tuple[torch.device, Block | None]]()
"""For each module whose calls are followed, its device, and the block that it needs, if any."""
_scopes = weakref.WeakKeyDictionary[nn.Module, ExitStack]()


def is_quantised(parameter: Tensor) -> bool:
    """Return whether it is more than rows of numbers that our kernels can send."""
    kind = parameter._ordinary_class if isinstance(parameter, OffloadedTensor) else type(parameter)
    if parameter.requires_grad or isinstance(parameter, ShardedTensor | Average):
        return False
    return kind is not nn.Parameter or not parameter.is_floating_point() or parameter.itemsize == 1


def parts_of(parameter: Tensor) -> list[Tensor]:
    """Return the dense tensors that hold its values, such as a packed weight and its scales."""
    if isinstance(parameter, ShardedTensor | UnshardedParameter):
        return []
    if type(parameter) in (nn.Parameter, Average):
        return [parameter] if is_dense(parameter) else []
    kind = parameter.device.type  # a wrapper's device may lack its index
    return [each for each in _tensors_within(parameter) if each.device.type == kind]


def _tensors_within(root: object) -> list[Tensor]:
    found, seen, level = [], set(), [root]
    for _ in range(_DEPTH):
        inner: list[object] = []
        for each in level:
            if id(each) in seen or isinstance(each, _NOT_PARTS) or callable(each):
                continue
            seen.add(id(each))
            if isinstance(each, OffloadedTensor) or (isinstance(each, Tensor) and is_dense(each)):
                found.append(each)
            inner += _contents_of(each)
        level = inner
    return found


def _contents_of(holder: object) -> Iterable[object]:
    if isinstance(holder, list | tuple):
        return holder
    return (holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})).values()


def storages_of(parameter: Tensor) -> list[OffloadedStorage]:
    found = filter(None, map(storage_of, parts_of(parameter)))
    return [storage for storage in dict.fromkeys(found) if not storage.stays]


def offload_parameter(parameter: Tensor, module: nn.Module, mapped: Tensor | None = None) -> None:
    """Offload a parameter from the device on which it lies, unless it is being trained.

    `mapped` is what it was before a move, if that lies in a file which the ranks have all mapped.
    """
    # cuDNN puts a recurrent layer's weights into one buffer, by itself.
    if isinstance(parameter, Average) or isinstance(module, nn.RNNBase):
        return
    if any(parameter in each for each in list(_trained.values())):
        return
    if parameter.requires_grad and (parameter.grad is not None or is_in_a_graph(parameter)):
        return
    by_storage: dict[int, list[Tensor]] = {}
    for part in parts_of(parameter):
        if not isinstance(part, OffloadedTensor) and part.nbytes >= LEAST_BYTES:
            by_storage.setdefault(id(part.untyped_storage()), []).append(part)
    if by_storage and type(parameter) is not nn.Parameter:
        _add_aliases_in(module, by_storage)
    block = Block()
    for aliases in by_storage.values():
        is_mapped = aliases[0] is parameter and _holds_the_same(mapped, parameter)
        values = bytes_of(mapped.untyped_storage()) if is_mapped and mapped is not None else None
        offloaded.offload(aliases, block, values)


def _add_aliases_in(module: nn.Module, by_storage: dict[int, list[Tensor]]) -> None:
    """A quantised layer may keep its weight a second time, in an attribute."""
    known = {id(each) for aliases in by_storage.values() for each in aliases}
    attributes = [value for name, value in vars(module).items() if not name.startswith("_")]
    for tensor in _tensors_within(attributes):
        if id(tensor) not in known and not isinstance(tensor, OffloadedTensor):
            by_storage.get(id(tensor.untyped_storage()), []).append(tensor)


def _holds_the_same(mapped: Tensor | None, parameter: Tensor) -> bool:
    if mapped is None or Geometry.of(mapped) != Geometry.of(parameter):
        return False
    ours, theirs = (bytes_of(each.untyped_storage()) for each in (parameter, mapped))
    return len(ours) == len(theirs) and have_same_bits(ours.cpu(), theirs)


@contextlib.contextmanager
def offloading(module: nn.Module, is_chosen: Choice) -> Iterator[None]:
    """Enter this around a move of a module's own parameters, to offload the chosen ones then."""
    mapped = {}
    with untracked():
        for name, parameter in module.named_parameters(recurse=False):
            is_plain = type(parameter) is nn.Parameter and parameter.is_cpu and is_dense(parameter)
            if is_plain and not parameter.untyped_storage().resizable():
                mapped[name] = whole_data(parameter)
    yield
    for name, parameter in module.named_parameters(recurse=False):
        if is_chosen(parameter):
            offload_parameter(parameter, module, mapped.get(name))


def offload_model(model: nn.Module, device: torch.device, is_chosen: Choice) -> None:
    """Pass the chosen parameters over the card one layer at a time, which may quantise them."""
    for module in model.modules():
        chosen = {id(p) for p in module.parameters(recurse=False) if is_chosen(p) and not p.is_meta}
        if chosen and not isinstance(module, nn.RNNBase):
            with offloading(module, is_chosen):
                convert_own_tensors(module, partial(_move_if_among, chosen, device))
    follow_calls(model)


def _move_if_among(chosen: set[int], device: torch.device, tensor: Tensor) -> Tensor:
    return tensor.to(device) if id(tensor) in chosen else tensor


def never_offload(parameters: Iterable[Tensor]) -> set[Tensor]:
    """These stay where they are, for as long as the caller keeps the result."""
    kept = set(parameters)
    _trained[id(kept)] = kept
    return kept


def restore(parameters: Sequence[Tensor], *, on_host: bool = False) -> None:
    """Make parameters ordinary ones of the card, or of the host."""
    for parameter in parameters:
        for part in parts_of(parameter):
            if isinstance(part, OffloadedTensor) and on_host and part is parameter:
                offloaded.become_ordinary(part, part.detach().to("cpu", copy=True))
            elif isinstance(part, OffloadedTensor):
                offloaded.keep_on_card(part)


def has_new_weights(model: nn.Module) -> bool:
    """Return whether `follow_calls` has not seen some, neither here nor in a model around it."""
    return not all(each.block.has_module for p in model.parameters() for each in storages_of(p))


def follow_calls(model: nn.Module) -> None:
    """Group the offloaded weights into blocks, and have each uploaded as its module is called."""
    held = {p: storages for p in model.parameters() if (storages := storages_of(p))}
    if not held:
        return
    device = next(iter(held.values()))[0].device

    def nbytes(module: nn.Module) -> int:
        return sum(storage.nbytes for p in module.parameters() for storage in held.get(p, ()))

    owned = own_parameters(model, _blocks_of(model, nbytes, nbytes(model)), list(held))
    repeated = [_block_of(parameters, held) for parameters in owned.values()]
    placed = {p: block for block, own in zip(repeated, owned.values(), strict=True) for p in own}
    order: dict[Block, None] = {}
    inside = {part for module in owned for part in module.modules()}
    for module in model.modules():
        own = owned.get(module) or [p for p in module.parameters(recurse=False) if p in held]
        if rest := [parameter for parameter in own if parameter not in placed]:
            placed |= dict.fromkeys(rest, _block_of(rest, held))
        block = placed[own[0]] if own else None
        if module in inside and module not in owned and (block is None or block in repeated):
            _blocks.pop(module, None)
        elif block is not None or nbytes(module):
            _follow(module, device, block)
        if block is not None:
            order[block] = None
    _expect_in_order(list(order), max((block.nbytes for block in repeated or order), default=0))


def _blocks_of(model: nn.Module, nbytes: Callable[[nn.Module], int], total: int) -> list[nn.Module]:
    """Find the repeated blocks. A stage of a U-Net may be half of it, and gives its own blocks."""
    found = []
    for block in repeated_blocks(model, layers=True):
        lists = (each for each in block.modules() if isinstance(each, nn.ModuleList))
        if nbytes(block) > total / _LARGEST_SHARE and any(map(repeated_blocks, lists)):
            found += _blocks_of(block, nbytes, total)
        else:
            found.append(block)
    return found


def _block_of(parameters: Sequence[Tensor], held: dict[Any, list[OffloadedStorage]]) -> Block:
    """Return the block of just these weights. One from an earlier call keeps what it has learnt."""
    storages = dict.fromkeys(storage for parameter in parameters for storage in held[parameter])
    block = next(iter(storages)).block
    if set(block.storages) != set(storages):
        block = Block()
        for storage in storages:
            uploader_of(storage.device).move(storage, block)
    return block


def _expect_in_order(blocks: Sequence[Block], largest: int) -> None:
    """Until a forward has run, it is taken to call the modules in the order of their making."""
    for before, block, after in zip([None, *blocks], blocks, [*blocks[1:], None], strict=False):
        block.successors.setdefault((False, before), after)
        block.lookahead, block.has_module = max(1, largest // 2), True


def _follow(module: nn.Module, device: torch.device, block: Block | None) -> None:
    _blocks[module] = device, block
    if module not in _scopes:
        _scopes[module] = add_scope(module, _calling)


def _calling(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    if (found := _blocks.get(module)) is None:
        return contextlib.nullcontext()
    device, block = found
    return uploader_of(device).calling(block)


def restore_model(model: nn.Module) -> None:
    """Remove the hooks, and make the weights ordinary tensors of their device."""
    restore(list(model.parameters()))
    for module in model.modules():
        _blocks.pop(module, None)
        _scopes.pop(module, ExitStack()).close()
