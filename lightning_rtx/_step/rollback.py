"""Take back what forward passes did to a model: running statistics, a VQ codebook and their like.

A forward may update any buffer or frozen parameter, and one that does so through `data` leaves no
trace. Small ones are therefore copied at every step. A large one is nearly always constant, so it
is copied only once it has been seen to change.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, nn

from lightning_rtx._comm import named_range
from lightning_rtx._step.snapshot import Saved, Slot, Slots, Snapshot, has_changed

_SMALL_NUMEL = 1 << 16
_LOOKS = 0, 8, 64, 512, 4096
"""The steps at which large tensors are compared with a copy on the host."""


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
    _slots: list[Slot] = field(default_factory=list)
    _sorted: Slots | None = None
    _before_forward: Snapshot | None = None
    _after_any_step: Snapshot | None = None
    _before_other_steps: dict[Slot, Saved] = field(default_factory=dict)
    """With several optimizers, the older values of the layers whose own has not stepped since."""
    _steps: int = 0

    def __bool__(self) -> bool:
        return bool(self._slots or self.log)

    def add_module(self, module: nn.Module, owners: set[int] | None = None) -> None:
        if owners is None or any(p.requires_grad for p in module.parameters()):
            owners = set(map(id, module.parameters()))
        has_flags = not type(module).__module__.startswith("torch.")
        held = [(True, *each) for each in module.named_buffers(recurse=False)]
        held += [(False, *each) for each in module.named_parameters(recurse=False)]
        for is_buffer, name, tensor in held:
            if not (tensor.requires_grad or nn.parameter.is_lazy(tensor) or tensor.is_inference()):
                is_small = tensor.numel() <= _SMALL_NUMEL or name.startswith("running_")
                reference = weakref.ref(module)
                self._slots.append(Slot(reference, name, owners, is_small, is_buffer, has_flags))
                self._sorted = None
        for child in module.children():
            self.add_module(child, owners)

    def remember(self) -> None:
        """Call this before a forward. Only the first call after a backward or a step copies."""
        if self.log:
            self.log.record_edits()
        if self._before_forward is None and self._slots:
            with named_range("the copy of buffers"):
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
                self._sorted = None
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
        own = {} if latest is None else dict(latest.suspects() if is_plain else latest.saved)
        own, self._before_other_steps = own | self._before_other_steps, {}
        if theirs:
            mine = set(map(id, stepped))
            for slot in [s for s in own if s.owners & theirs and not s.owners & mine]:
                self._before_other_steps[slot] = own.pop(slot)
        for slot, saved in own.items():
            if not slot.is_copied and has_changed(slot, saved, may_wait=False):
                slot.is_copied, self._sorted = True, None
        if not keep:
            self._sorted = None  # a restore may find more to copy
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
                if key in state_dict and has_changed(slot, saved):
                    state_dict[key] = saved.values.clone()

    def _take_snapshot(self) -> Snapshot:
        copies_large = self._steps in _LOOKS
        found = self._sorted.snapshot(copies_large=copies_large) if self._sorted else None
        if found is None:
            _modules = [slot.module() for slot in self._slots]  # none may be collected meanwhile
            self._sorted = Slots(self._slots)
            self._slots = self._sorted.all.copy()
            found = self._sorted.snapshot(copies_large=copies_large)
        assert found is not None
        return found


def _undo(edits: list[Callable[[], None]]) -> None:
    for undo in reversed(edits):
        undo()


def _restore(snapshot: dict[Slot, Saved], *, is_spoiled: bool) -> None:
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
        elif saved.values is None and has_changed(slot, saved):
            slot.is_copied = True
            warnings.warn(
                f"A skipped batch has changed {type(module).__name__}.{slot.name}, which had been "
                "constant and is too large to copy on suspicion. It could not be restored this "
                "time, and will be from now on.",
                stacklevel=1,
            )
