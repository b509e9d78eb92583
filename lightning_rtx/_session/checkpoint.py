"""What a checkpoint holds of a run: our own state, and the models' and optimizers' whole ones."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from lightning_rtx._durable import FORMAT, check_format
from lightning_rtx._transforms import qat

if TYPE_CHECKING:
    from lightning_rtx._session.session import Session

WEIGHTS_STATE = frozenset({"replicated_weights", "local_steps"})
"""The optional parts of a session's state that go with the models' weights."""
_RESIDUALS_LEFT_OUT = (
    "Not all ranks take part in this save, so it lacks the others' residuals of error feedback. A "
    "resume loses one step's rounding error. To resume bit for bit, let every rank save."
)


class Checkpoint:
    """Gives a front end the contents to save, and takes those that it has loaded."""

    def __init__(self, session: "Session") -> None:
        self._session: Session = weakref.proxy(session)  # a cycle would keep models alive
        self._models, self._state = session.models, session.state
        self._wants_whole = True

    def state_dict(self) -> dict[str, Any]:
        """Our part of a checkpoint. It has the residuals of all ranks if all ranks call this."""
        world, ranges = self._session.world.comm(), [qat.ranges_of(model) for model in self._models]
        data = self._session.data
        is_spread = self._state.residuals.kept or (data and data.stream)
        gathers = not (is_spread and self._models.barrier.missing_ranks())
        if self._state.residuals.kept and not gathers:
            warnings.warn(_RESIDUALS_LEFT_OUT, stacklevel=1)
        replicated = self._models.store.replicated
        optional = {
            "ranges": any(ranges) and ranges,
            "replicated_weights": replicated and replicated.state_dict(),
            "local_steps": self._models.sync.state_dict(),
        }
        return {name: part for name, part in optional.items() if part} | {
            "format": FORMAT,
            "world_size": self._session.world.size or world.size,
            "steps": self._state.steps,
            "scaler": self._state.scaler_state(world, gathers=gathers),
            "elasticity": data.state(gathers=gathers) if data else None,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """A part that a stock checkpoint or a front end does not have may be left out."""
        check_format("The checkpoint's lightning-rtx state", saved.get("format", FORMAT))
        if self._session.data and "elasticity" in saved:
            self._session.data.load(saved["elasticity"])
        self._state.residuals.clear()
        self._session.replicas.request()
        if "scaler" in saved:
            self._state.load_scaler_state(saved["scaler"], self._session.world.comm())
        self._state.steps = saved.get("steps", self._state.steps)
        self.load_weights_state(saved)
        self._models.buffers.clear()
        for model, ranges in zip(self._models, saved.get("ranges", ()), strict=False):
            qat.load_ranges(model, ranges)

    def load_weights_state(
        self, saved: Mapping[str, Any], *, is_model_loaded: bool = False
    ) -> None:
        """Load the parts that `WEIGHTS_STATE` names."""
        self._models.sync.load_state_dict(saved.get("local_steps", {}))
        if replicated := self._models.store.replicated:
            replicated.load_state_dict(saved.get("replicated_weights", {}))
            if is_model_loaded:
                replicated.restore_saved()

    @contextlib.contextmanager
    def saving(self, *, writes: bool) -> Iterator[None]:
        """In this block, a rank that writes nothing gets placeholders for the others' shards."""
        before, self._wants_whole = self._wants_whole, writes
        try:
            yield
        finally:
            self._wants_whole = before

    def model_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """The weights as a checkpoint holds them: whole, and the masters where there are any.

        With sharding, all ranks call this together.
        """
        self._models.synchronize()
        if self._models.store.gathers_weights:
            self._models.check_all_ranks_save()
        weights = self._models.store.state_dict(model, is_wanted=self._wants_whole)
        if (
            self._session.data
        ):  # a step that is under way will be run again, so its forward must not count
            self._models.buffers.rewind(model, weights)
        return weights

    def optimizer_state_dict(self, optimizer: Optimizer) -> Any:
        """The optimizer's whole state. With sharding, all ranks call this."""
        self._models.check_all_ranks_save()
        return self._models.store.optimizer_state_dict(optimizer, is_wanted=self._wants_whole)
