"""Take back what forward passes did to the running statistics of normalisation layers."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_Slot = tuple[nn.Module, str]
"""A buffer by its place, since moving a module replaces the tensor."""
_Snapshot = dict[_Slot, Tensor]


class BufferSnapshot:
    def __init__(self) -> None:
        self._owners: dict[_Slot, set[Tensor]] = {}
        """The trainable parameters of the layer, or of the nearest module around it with any."""
        self._before_forward: _Snapshot | None = None
        self._after_any_step: _Snapshot = {}
        self._after_own_step: _Snapshot = {}

    def watch(self, module: nn.Module, around: nn.Module | None = None) -> None:
        if around is None or any(p.requires_grad for p in module.parameters()):
            around = module
        for name, buffer in module.named_buffers(recurse=False):
            is_statistic = name.startswith("running_") or name == "num_batches_tracked"
            if is_statistic and not nn.parameter.is_lazy(buffer):
                self._owners[module, name] = set(around.parameters())
        for child in module.children():
            self.watch(child, around)

    def remember(self) -> None:
        """Before a forward. Only the first call after a backward or a step copies anything."""
        if self._before_forward is None and self._owners:
            self._before_forward = self._copy()
            self._after_any_step = self._after_any_step or self._before_forward
            self._after_own_step = self._before_forward | self._after_own_step

    def end_micro_batch(self, *, keep: bool) -> None:
        if not keep:
            _restore(self._before_forward or {})
        self._before_forward = None

    def end_step(
        self, stepped: Iterable[Tensor], others: Iterable[Tensor], *, keep: bool, nan_loss: bool
    ) -> None:
        """An optimizer answers for all layers but those of the `others`' parameters.

        A `nan_loss` forward has harmed every layer that it ran through, whoever owns it.
        """
        if not self._owners:
            return
        mine, theirs = set(stepped), set(others)
        own = {
            slot: self._after_own_step.pop(slot)
            for slot, owners in self._owners.items()
            if slot in self._after_own_step and (owners & mine or not owners & theirs)
        }
        if not keep:
            _restore((self._after_any_step if nan_loss else {}) | own)
        self._before_forward, self._after_any_step = None, {}

    def rewind(self, model: nn.Module, state_dict: dict[str, Tensor]) -> None:
        """Put the statistics as they were after the last step into the model's `state_dict`."""
        prefixes = {module: name + "." * bool(name) for name, module in model.named_modules()}
        for (module, name), values in self._after_any_step.items():
            if module in prefixes and (key := prefixes[module] + name) in state_dict:
                state_dict[key] = values

    def _copy(self) -> _Snapshot:
        groups: dict[object, _Snapshot] = defaultdict(dict)
        for module, name in self._owners:
            if (buffer := module._buffers[name]) is not None:
                groups[buffer.device, buffer.dtype][module, name] = buffer.detach()
        copies: _Snapshot = {}
        for group in groups.values():  # a few launches, where a network has hundreds of buffers
            copies.update(zip(group, torch._foreach_mul(list(group.values()), 1), strict=True))
        return copies


def _restore(snapshot: _Snapshot) -> None:
    for (module, name), values in snapshot.items():
        # Through `data`, because a graph that has saved the buffer may still be run.
        module.get_buffer(name).data.copy_(values)
