"""The one order of a save and of a load, and what a checkpoint holds of a run."""

import contextlib
import logging
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from lightning_rtx._checkpoint import recovery, saving
from lightning_rtx._checkpoint.receiving import checkpoint_of_rank_zero
from lightning_rtx._comm import SingleRank
from lightning_rtx._durable import FORMAT, check_format
from lightning_rtx._errors import UnfinishedSaveError
from lightning_rtx._transforms import qat

if TYPE_CHECKING:
    from lightning_rtx._session.session import Session

_log = logging.getLogger("lightning_rtx")

WEIGHTS_STATE = frozenset({"replicated_weights", "local_steps"})
"""The optional parts of a session's state that go with the models' weights."""
_RESIDUALS_LEFT_OUT = (
    "Not all ranks take part in this save, so it lacks the others' residuals of error feedback. A "
    "resume loses one step's rounding error. To resume bit for bit, let every rank save."
)


class Checkpointer:
    """Gives a front end the contents to save and a safe place for them, and takes those it loads.

    A rank waits for the others in a save only where they hold a part of the state.
    """

    def __init__(self, session: "Session") -> None:
        self._session: Session = weakref.proxy(session)  # a cycle would keep models alive
        self._models, self._state = session.models, session.state
        self._wants_whole = True

    @contextlib.contextmanager
    def saving(
        self,
        folder: Path,
        own_files: Sequence[str],
        *,
        writes: bool,
        in_place: saving.InPlace,
        replaces_all: bool = False,
    ) -> Iterator[saving.FolderSave | None]:
        """The context in which a framework saves into a folder. Any ranks may enter it.

        Args:
            own_files: What the framework writes there on this rank, unless it `writes`.
            writes: Whether this rank writes the weights. Only such a rank gets a `FolderSave`.
            in_place: What else is written into the folder itself.
            replaces_all: Whether the folder's present files are to go.
        """
        session, barrier = self._session, self._models.barrier
        saver = saving.Saver(
            session.world.comm().rank, barrier.token, session.agreement.joint_steps
        )
        part: AbstractContextManager[saving.FolderSave | None]
        if writes:
            part = saving.saving_weights(folder, saver, in_place, replaces_all=replaces_all)
        else:
            part = saving.saving_own_files(folder, saver, own_files, has_hooks=in_place == "hooks")
        with part as save, self._models.explaining():
            yield save

    @contextlib.contextmanager
    def loading(
        self,
        path: Path | None,
        *,
        latest: Callable[[], Path | None] | None = None,
        is_latest: bool = False,
        is_joint: bool = True,
    ) -> Iterator[Path | None]:
        """Give the path from which this rank is to load. See `checkpoint_of_rank_zero`.

        Args:
            latest: Finds the checkpoint to load in the place of one whose save was cut short.
            is_joint: Whether all ranks are known to make this call.
        """
        comm, barrier = self._session.world.comm(), self._models.barrier
        is_first = comm.rank == 0
        if not is_joint and not barrier.have_all_come("load", barrier.patience):
            comm = SingleRank()
        recover = partial(recovery.recover, is_wanted=True)
        while said := comm.broadcast_object(is_first and path and recover(path), 0):
            if latest is None:
                raise UnfinishedSaveError(
                    f"{said} Start the script again, so that it finds the checkpoint before."
                )
            if is_first:
                _log.warning(
                    "lightning-rtx: %s The run goes on from the save before, if any.", said
                )
            path = latest()
        with checkpoint_of_rank_zero(comm, path, is_latest=is_latest) as found:
            yield found

    def run_state(self) -> dict[str, Any]:
        """Our part of a checkpoint. It has the residuals of all ranks if all ranks call this."""
        world, ranges = self._session.world.comm(), [qat.ranges_of(model) for model in self._models]
        data = self._session.data
        is_spread = self._state.residuals.kept or (data and data.stream)
        gathers = not (is_spread and self._is_any_rank_missing())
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

    def _is_any_rank_missing(self) -> bool:
        """A save without a lost rank's part must not replace a whole one, except as a rescue."""
        barrier = self._models.barrier
        if barrier.has_lost_a_rank:
            return True
        barrier.check_none_lost(meeting := barrier.meet(""))
        return bool(meeting.missing)

    def load_run_state(self, saved: Mapping[str, Any]) -> None:
        """A part that a stock checkpoint or a front end does not have may be left out."""
        check_format("The checkpoint's lightning-rtx state", saved.get("format", FORMAT))
        if self._session.data and "elasticity" in saved:
            self._session.data.load(saved["elasticity"])
        self._state.residuals.clear()
        self._session.replicas.request()
        self._state.has_stepped_apart = False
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
    def gathering(self, *, writes: bool) -> Iterator[None]:
        """In this block, a rank that writes nothing gets placeholders for the others' shards."""
        before, self._wants_whole = self._wants_whole, writes
        try:
            yield
        finally:
            self._wants_whole = before

    def model_state(self, model: nn.Module) -> dict[str, Any]:
        """The weights as a checkpoint holds them: whole, and the masters where there are any.

        With sharding, all ranks call this together.
        """
        self._models.synchronize()
        if self._models.store.gathers_weights:
            self._models.check_all_ranks_save()
        weights = self._models.store.state_dict(model, is_wanted=self._wants_whole)
        if self._session.data:  # a step under way will be run again, so its forward must not count
            self._models.buffers.rewind(model, weights)
        return weights

    def optimizer_state(self, optimizer: Optimizer) -> Any:
        """The optimizer's whole state. With sharding, all ranks call this."""
        self._models.check_all_ranks_save()
        return self._models.store.optimizer_state_dict(optimizer, is_wanted=self._wants_whole)
