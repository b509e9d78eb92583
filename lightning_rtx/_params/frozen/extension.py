"""The frozen weights of one run's models."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lightning_rtx._comm import Communicator
from lightning_rtx._comm.cards import with_index
from lightning_rtx._compat.distributed import ignoring_in_ddp
from lightning_rtx._config import RTXConfig
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.frozen import models, sharing
from lightning_rtx._params.frozen.uploader import uploader_of
from lightning_rtx._params.sharded import ignored_by_ddp
from lightning_rtx._step.decision import Report, StepDecision
from lightning_rtx._step.extension import PendingStep, StepExtension

_NOTHING_FROZEN = (
    "offload.frozen has nothing to act on, since no model that was set up has frozen weights. "
    "Freeze the base before the model is set up."
)


class FrozenWeights(StepExtension):
    """Keeps all frozen weights in host memory, or in stage 3 alone, prepares the quantised ones."""

    def __init__(
        self, config: RTXConfig, stage: int, world: Communicator, device: torch.device
    ) -> None:
        self.offloads = config.offload.frozen
        self._stage, self._device = stage, with_index(device)
        self._uploader = uploader_of(self._device)
        self._budget = _budget(config, world)
        self._left_out = weakref.WeakKeyDictionary[nn.Module, list[Tensor]]()
        """By model, since torch cannot move some parameters while they have a weak reference."""
        self._trained = weakref.WeakKeyDictionary[nn.Module, set[Tensor]]()
        self._shared_at = self._uploader.changes
        self._changes: int | None = None
        """The uploader's count of changes after the last step."""

    @property
    def nbytes(self) -> int:
        """How much of this process's weights lives in host memory."""
        return sum(each.nbytes for each in self._uploader.storages if each.host is not None)

    def _is_chosen(self, parameter: Tensor) -> bool:
        return not parameter.requires_grad if self.offloads else models.is_quantised(parameter)

    # Setup

    def building(self) -> AbstractContextManager[Any]:
        """Return the context in which a framework has a model built on the card."""

        def offload(module: nn.Module, _: str, parameter: Tensor) -> None:
            if self.offloads and parameter.is_cuda:
                models.offload_parameter(parameter, module)

        return register_module_parameter_registration_hook(offload)

    def restore_trained(self, model: nn.Module) -> None:
        """A model that came to the card before anything was frozen has had those offloaded too."""
        self._left_out[model] = []
        trained: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        self._trained[model] = models.never_offload(trained)
        models.restore(trained, on_host=self._stage == 3)

    def place(self, model: nn.Module) -> None:
        """Afterwards, a move of the model to the card leaves these weights on the host."""
        models.offload_model(model, self._device, self._is_chosen)

    def join(self, model: nn.Module, comm: Communicator) -> list[Tensor]:
        """Give all ranks the same weights, and return those that DDP and sharding must leave out.

        All ranks of `comm` call this together.
        """
        self.place(model)
        local = ignored_by_ddp(model)
        named = {n: p for n, p in model.named_parameters() if self._is_chosen(p) and p not in local}
        named = {name: p for name, p in named.items() if models.parts_of(p)}
        if any(parameter.requires_grad for parameter in model.parameters()) or not self.offloads:
            parts = {
                f"part {number} of '{name}'": part
                for name, parameter in named.items()
                for number, part in enumerate(models.parts_of(parameter))
            }
            sharing.take_first(parts, comm)
        if self.offloads:
            sharing.host_memory().share_together(self._device, comm)
            self._shared_at = self._uploader.changes
            self._uploader.set_budget(self._budget)
        self._left_out[model] = list(named.values())
        return self._left_out[model]

    # Steps

    def _unfrozen(self) -> list[Tensor]:
        return [p for parameters in self._left_out.values() for p in parameters if p.requires_grad]

    def report(self, step: PendingStep) -> Sequence[float]:
        """Say whether a weight has a gradient that sharding does not know of."""
        return [self._stage > 1 and any(p.grad is not None for p in self._unfrozen())]

    def after_decision(
        self,
        step: PendingStep,
        decision: StepDecision,
        reports: Sequence[Report],
        rows: Sequence[Sequence[float]],
    ) -> StepDecision:
        if any(map(any, rows)):
            raise ConfigError(
                "A weight that was frozen at setup is trained now, which offload.frozen and "
                f"quantised weights do not allow in sharding.stage {self._stage}. Leave it "
                "trainable until the model is set up, or use stage 1."
            )
        return decision

    def after_step(self, decisions: Sequence[StepDecision]) -> None:
        has_frozen = any(self._left_out.values()) or self._uploader.storages
        if self.offloads and self._changes is None and not has_frozen:
            warnings.warn(_NOTHING_FROZEN, stacklevel=1)
        if self.offloads:
            self._share_what_has_come()
        self._changes = self._uploader.changes
        if self._stage < 2:
            models.restore(self._unfrozen())
        self._uploader.end_step()

    def _share_what_has_come(self) -> None:
        """A weight that is new, or edited, is shared once a whole step has left it alone."""
        changes = self._uploader.changes
        if changes != self._shared_at and self._changes in (None, changes):
            self._shared_at = changes
            try:
                sharing.host_memory().share(self._device)
            except ConfigError as error:  # the run is healthy without it
                warnings.warn(f"{error} This rank keeps its own copy.", stacklevel=1)

    # What a `BufferSnapshot` calls

    def record_edits(self) -> None:
        if self._uploader.undo is None:
            self._uploader.undo = []

    def take_edits(self) -> list[Callable[[], None]]:
        undo, self._uploader.undo = self._uploader.undo, None
        return undo or []

    def close(self, *, orderly: bool) -> None:
        """On a card, the weights stay offloaded until the script moves them."""
        self.take_edits()
        self._trained.clear()
        if self._device.type == "cpu" and (orderly or self.offloads):
            for model in self._left_out:
                models.restore_model(model)


@contextlib.contextmanager
def left_out(model: nn.Module, parameters: Sequence[Tensor]) -> Iterator[set[str]]:
    """Have DDP and sharding ignore these parameters while they are set up. It gives their names."""
    chosen = set(map(id, parameters))
    named = model.named_parameters(remove_duplicate=False)
    names = {name for name, parameter in named if id(parameter) in chosen}
    with ignoring_in_ddp(model, names) if names else contextlib.nullcontext():
        yield names


def _budget(config: RTXConfig, world: Communicator) -> int | None:
    """Return the bytes that may stay on this rank's card, or None for as many as fit."""
    if config.offload.frozen and config.tuning.enable:
        raise ConfigError(
            "tuning cannot be used with offload.frozen, since it times copies of the whole model. "
            "Turn one of them off."
        )
    gib = config.offload.resident_gib
    if isinstance(gib, list):
        if len(gib) != world.size:
            raise ConfigError(
                f"offload.resident_gib has {len(gib)} numbers, and the run {world.size} rank(s). "
                "Give one for each rank, one number for all, or 'auto'."
            )
        gib = gib[world.rank]
    return None if gib == "auto" else int(gib * 2**30)
