"""The exact values of this rank's rows, where the model's own weights are rounded copies."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rtx._comm import Communicator, as_real
from lightning_rtx._compat.autograd import local_shard
from lightning_rtx._params.partition import Partition
from lightning_rtx._step.gradients import have_same_bits

_CPU, _ALL = torch.device("cpu"), slice(None)


class Masters:
    """Holds the tensors that optimizers really step on.

    Args:
        keeps_fp32: False where an fp32 copy of a low-precision parameter lasts only for its step.
        offloads: Whether optimizers step in host memory.
    """

    def __init__(self, *, keeps_fp32: bool, offloads: bool) -> None:
        self.keeps_fp32, self.offloads = keeps_fp32, offloads
        self.partition = Partition()
        self.sends_differences = False
        """Whether the weights of sharded parameters only follow their masters, by rounded steps."""
        self.low_precision: set[Tensor] = set()
        """The parameters that are stepped in fp32, and held in a half type."""
        self.mastered: set[Tensor] = set()
        """Those that have a master. It is the same on all ranks."""
        self.values: dict[Tensor, Tensor] = {}
        """This rank's rows of each master."""
        self.published: dict[Tensor, Tensor] = {}
        """This rank's rows of each weight as the last difference left them, to notice edits by."""
        self._half_gradients: dict[Tensor, Tensor] = {}

    def add_low_precision(self, downcast: Mapping[Tensor, Tensor]) -> None:
        """Take low-precision parameters, with their former values."""
        self.low_precision.update(downcast)
        if not self.keeps_fp32:
            return
        for parameter, values in downcast.items():
            if parameter.requires_grad or values.dtype == torch.float32:
                self.mastered.add(parameter)
                self.values[parameter] = values.float()
                if self.offloads or not parameter.requires_grad:  # a frozen one is only ever saved
                    self.values[parameter] = self.values[parameter].cpu()

    def broadcast(self, parameters: Iterable[Tensor], comm: Communicator) -> None:
        """Start all ranks from the first one's masters. DDP broadcasts only the model's weights."""
        for parameter in (p for p in parameters if p in self.values and comm.size > 1):
            master = self.values[parameter]
            if local_shard(master) is master:
                comm.take_first(master)

    def keep_own_rows(self, parameters: Iterable[Tensor]) -> None:
        """Keep only this rank's rows of masters whose parameters have just been dealt out."""
        for parameter in parameters:
            if parameter in self.values:
                self.set_master(parameter, self.values[parameter])

    def is_kept(self, parameter: Tensor) -> bool:
        """Whether the parameter has a master between steps, once it has been stepped."""
        return self.is_followed(parameter) or (self.keeps_fp32 and parameter in self.low_precision)

    def is_followed(self, parameter: Tensor) -> bool:
        return self.sends_differences and self.partition.is_sharded(parameter)

    def dtype_of(self, parameter: Tensor) -> torch.dtype:
        return torch.float32 if parameter in self.low_precision else parameter.dtype

    def device_of(self, parameter: Tensor) -> torch.device:
        return _CPU if self.offloads else parameter.device

    def copy_for_step(
        self, parameter: Tensor, rows: Tensor, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Copy a parameter's rows, or their gradient, to where they are stepped."""
        layout = torch.contiguous_format if self.partition.splits_tensors else torch.preserve_format
        return torch.empty_like(
            rows,
            dtype=dtype or self.dtype_of(parameter),
            device=self.device_of(parameter),
            memory_format=layout,
            pin_memory=self.offloads and parameter.is_cuda,
        ).copy_(rows.detach())

    def set_master(self, parameter: Tensor, whole: Tensor) -> None:
        if self.is_kept(parameter):
            self.mastered.add(parameter)
            self.pop_master(parameter)
            if (rows := self.partition.shard_of(parameter, whole)) is not None:
                self.values[parameter] = (
                    self.copy_for_step(parameter, rows)
                    if parameter.requires_grad
                    else rows.detach().to(_CPU, self.dtype_of(parameter), copy=True)
                )

    def pop_master(self, parameter: Tensor) -> Tensor | None:
        self.published.pop(parameter, None)
        return self.values.pop(parameter, None)

    def rows_of(self, parameter: Tensor) -> Tensor | None:
        """This rank's rows of the weight itself."""
        return self.partition.shard_of(parameter, parameter.detach())

    def exact(self, parameter: Tensor, rows: Tensor) -> Tensor:
        """Give the master of these rows, but the weight wherever that was edited since the step."""
        return reconciled(self.values.get(parameter), rows, self.published.get(parameter))

    def optimizer_param(self, parameter: Tensor, rows: Tensor) -> Tensor:
        """Return the tensor that the optimizer updates: the master, or these rows themselves."""
        master, device = self.values.get(parameter), self.device_of(parameter)
        if master is None:
            is_usable = (rows.dtype, rows.device) == (self.dtype_of(parameter), device)
            is_usable &= rows.is_contiguous() or not self.partition.splits_tensors
            if not self.is_kept(parameter):
                return rows if is_usable else self.copy_for_step(parameter, rows)
            master = self.copy_for_step(parameter, rows)
        elif (found := self.exact(parameter, rows.to(master.device))) is not master:
            master.copy_(found)
        self.values[parameter] = (
            master if master.device == device else self.copy_for_step(parameter, master)
        )
        return self.values[parameter]

    def write_back(self, parameter: Tensor, rows: Tensor, stepped: Tensor) -> None:
        """Keep the updated result of `optimizer_param`, and copy it into the weight's rows."""
        if parameter in self.values:
            self.values[parameter] = stepped
        if not self.is_followed(parameter) and stepped.data_ptr() != rows.data_ptr():
            rows.copy_(stepped)

    def shape_of(self, parameter: Tensor) -> torch.Size:
        """The shape of what `read` gives."""
        return _real_rows(parameter).shape

    def read(self, parameter: Tensor, rows: slice = _ALL) -> Tensor:
        """Give rows of an unsharded weight, real and in at least fp32. They may be a view."""
        master = self.values.get(parameter)
        found = None if master is None else _real_rows(master)[rows]
        return reconciled(found, _real_rows(parameter)[rows])

    def write(self, parameter: Tensor, values: Tensor, rows: slice = _ALL) -> None:
        """Set rows of an unsharded weight and of its master. It does not count as an edit."""
        for tensor in (parameter, self.values.get(parameter)):
            if tensor is not None:
                target = _real_rows(tensor)[rows]
                target.copy_(values.view(target.shape))

    def note_published(self, parameter: Tensor, rows: Tensor) -> None:
        if parameter in self.published:
            self.published[parameter].copy_(rows)
        else:
            self.published[parameter] = self.copy_for_step(parameter, rows, rows.dtype)

    def upcast(self, parameters: Sequence[Tensor]) -> None:
        """Give low-precision parameters fp32 gradients, so that these can be unscaled in place."""
        if not self.low_precision:
            return
        for parameter in parameters:
            half = parameter.grad
            if parameter in self.low_precision and half is not None and half.dtype != torch.float32:
                self._half_gradients[parameter] = half  # which may be a view of DDP's bucket
                _set_gradient(parameter, half.float())

    @torch.no_grad()
    def downcast(self, parameters: Sequence[Tensor]) -> None:
        """Undo `upcast`, before a backward adds to the gradients again."""
        if not self._half_gradients:
            return
        for parameter in parameters:
            if (half := self._half_gradients.pop(parameter, None)) is not None:
                fp32 = parameter.grad
                _set_gradient(parameter, None if fp32 is None else half.copy_(fp32))


def reconciled(master: Tensor | None, weight: Tensor, unedited: Tensor | None = None) -> Tensor:
    """Give the master, but the weight wherever it is not `unedited`, or the rounded master."""
    if master is None:
        return weight.to(torch.promote_types(weight.dtype, torch.float32))
    master = master.to(weight.device)
    before = master.to(weight.dtype) if unedited is None else unedited.to(weight.device)
    if weight.is_cpu and have_same_bits(before, weight):  # on a card, the host would wait
        return master
    is_edited = before != weight
    if unedited is not None:  # a pruned weight stays zero if its difference was rounded away
        is_edited |= (weight == 0) & is_edited.any()
    return torch.where(is_edited, weight, master)


def _real_rows(tensor: Tensor) -> Tensor:
    return torch.atleast_1d(as_real(tensor.data))


def _set_gradient(parameter: Any, gradient: Tensor | None) -> None:
    parameter.grad = None
    parameter.grad_dtype = parameter.dtype if gradient is None else gradient.dtype
    parameter.grad = gradient
