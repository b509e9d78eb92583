"""The one order of a save and of a load, and what a checkpoint holds of a run."""

import contextlib
import copy
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_rtx._checkpoint import manifest, recovery
from lightning_rtx._checkpoint.files import read_state
from lightning_rtx._checkpoint.receiving import checkpoint_of_rank_zero
from lightning_rtx._checkpoint.run import Run
from lightning_rtx._checkpoint.saving import (
    FolderSave,
    InPlace,
    Saver,
    saving_own_files,
    saving_weights,
)
from lightning_rtx._comm import Communicator, SingleRank
from lightning_rtx._config.storage import FORMAT, check_format
from lightning_rtx._errors import RingError, RTXError, UnfinishedSaveError
from lightning_rtx._health import Meeting
from lightning_rtx._params import gather_for_save
from lightning_rtx._transforms import qat

Ranks = Literal["all", "unknown"]
"""Which ranks make a call: all of them, or those that the script has chosen."""
_WEIGHTS_STATE = "replicated_weights", "local_steps"
"""The optional parts of a run's state that go with the models' weights."""
_SCALER_FILE = "scaler.pt"
"""Accelerate and transformers read the loss scale from it."""
_SAVED_OVER = (
    f"lightning-rtx: a stock framework has saved over %s, so its {manifest.STATE} is outdated and "
    f"is not loaded. If you have only edited the files, delete {manifest.MANIFEST}."
)
_RESIDUALS_LEFT_OUT = (
    "Not all ranks take part in this save, so it lacks the others' residuals of error feedback. A "
    "resume loses one step's rounding error. To resume bit for bit, let every rank save."
)
_log = logging.getLogger("lightning_rtx")


class _Save(NamedTuple):
    """The save that is under way."""

    ranks: Ranks
    writes: bool


class Checkpointer:
    """Gives a front end the contents to save and a safe place for them, and takes those it loads.

    A save has this order. `saving` gives the workers of local steps one model. Inside it,
    `writing_folder` opens a draft, and `model_state`, `optimizer_state` and `run_state` gather what
    is spread over the ranks. The draft is committed as its block ends. A rank waits for the others
    only where they hold a part of the state. If they go past the save, it fetches those parts.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._models, self._state = run, run.models, run.state
        self._save: _Save | None = None

    @property
    def _world(self) -> Communicator:
        return self._models.world.comm()

    # Saves

    @contextlib.contextmanager
    def saving(self, ranks: Ranks, *, writes: bool) -> Iterator[None]:
        """Enter this around a save, or a part of one.

        Args:
            writes: Whether this rank keeps the state. Another gets placeholders for others' shards.
        """
        outer, self._save = self._save, _Save(ranks, writes)
        try:
            with contextlib.ExitStack() as stack:
                if outer is None:
                    self._models.synchronize_workers(is_joint=ranks == "all")
                stack.enter_context(self._models.explaining())
                if outer is None and writes and self._models.local_steps is not None:
                    stack.enter_context(self._models.local_steps.showing_mean())
                yield
        finally:
            self._save = outer

    @contextlib.contextmanager
    def _in_save(self) -> Iterator[_Save]:
        """A script may also ask for a state by itself, on whichever ranks."""
        with contextlib.ExitStack() as stack:
            if self._save is None:
                stack.enter_context(self.saving("unknown", writes=True))
            assert self._save is not None
            yield self._save

    def writing_folder(
        self,
        folder: Path,
        own_files: Sequence[str],
        in_place: InPlace,
        *,
        replaces_all: bool = False,
    ) -> AbstractContextManager[FolderSave | None]:
        """Inside `saving`, return the context in which a framework writes into a folder.

        Only a rank that `writes` gets a `FolderSave` from it.

        Args:
            own_files: What the framework writes there on any other rank.
            in_place: What else is written into the folder itself.
            replaces_all: Whether the folder's present files are to go.
        """
        assert self._save is not None
        saver = Saver(self._world.rank, self._models.health.token, self._run.joint_steps)
        if self._save.writes:
            return saving_weights(folder, saver, in_place, replaces_all=replaces_all)
        return saving_own_files(folder, saver, own_files, has_hooks=in_place == "hooks")

    @property
    def replaces_weights(self) -> bool:
        """Whether `model_state` gives other weights than a model's own `state_dict` does."""
        return self._models.store.gathers_weights

    def model_state(self, model: nn.Module) -> dict[str, Any]:
        """Return the weights as a checkpoint holds them: whole, and from any masters."""
        store, local_steps = self._models.store, self._models.local_steps
        with self._in_save() as save:
            shapes = [tensor.shape for tensor in model.parameters()]
            is_joint = not self.replaces_weights or self._is_joint(f"a model of {shapes}")
            weights = store.state_dict(model, is_wanted=save.writes, is_joint=is_joint)
            if local_steps is not None and local_steps.is_showing_mean:
                weights = copy.deepcopy(weights)  # since the worker gets its own weights back
        if self._run.data:  # a step under way will be run again, so its forward must not count
            self._models.buffers.put_saved_into(model, weights)
        return weights

    def optimizer_state(self, optimizer: Optimizer) -> Any:
        """Return the optimizer's whole state."""
        store, is_wanted = self._models.store, self._save is None or self._save.writes
        shapes = [each.shape for group in optimizer.param_groups for each in group["params"]]
        is_joint = self._is_joint(f"an optimizer of {shapes}")
        return store.optimizer_state_dict(optimizer, is_wanted=is_wanted, is_joint=is_joint)

    def gathered(self, content: Any) -> Any:
        """Replace each sharded tensor in nested containers by the whole one."""
        if self._models.store.shards == 1:
            return content
        with self._in_save() as save:
            return gather_for_save(content, is_wanted=save.writes)

    def _is_joint(self, subject: str) -> bool:
        """Raise where the framework's own barrier would follow, and wait for ever."""
        is_joint = self._models.store.is_joint(subject)
        if not is_joint and self._save and self._save.ranks == "all":
            raise RTXError(
                "This save ends in a barrier, so all ranks must save together, and another rank "
                "has not made the same call. Call it on all ranks: only the first writes the file."
            )
        return is_joint

    def run_state(self) -> dict[str, Any]:
        """Return our part of a checkpoint. It has all ranks' residuals if all ranks call this."""
        world, data = self._world, self._run.data
        with self._in_save() as save:
            is_spread = bool(self._state.residuals) or (data and data.stream)
            gathers = not is_spread or self._have_all_come(save)
            if self._state.residuals and not gathers:
                warnings.warn(_RESIDUALS_LEFT_OUT, stacklevel=1)
            return self._optional_parts(save) | {
                "format": FORMAT,
                "world_size": self._models.world.size or world.size,
                "steps": self._state.steps,
                "scaler": self._state.scaler_state(world, gathers=gathers),
                "elasticity": data.state_dict(gathers=gathers) if data else None,
            }

    def _optional_parts(self, save: _Save) -> dict[str, Any]:
        extensions = self._run.extensions.by_name()
        parts: dict[str, Any] = {name: each.state_dict() for name, each in extensions.items()}
        ranges = [qat.ranges_of(model) for model in self._models]
        if any(ranges):
            parts["ranges"] = ranges
        store = self._models.store
        parts["replicated_weights"] = store.replicated_state_dict(is_wanted=save.writes)
        return {name: part for name, part in parts.items() if part}

    def _have_all_come(self, save: _Save) -> bool:
        """A save without a lost rank's part must not replace a whole one, except as a rescue."""
        health = self._models.health
        if health.has_lost_a_rank:
            return False
        if save.ranks == "all" or self._world.size == 1:
            return True
        return health.arrivals(Meeting.SAVE).have_all_come

    def flat_run_state(self) -> dict[str, Any]:
        """Return the scaler's state with the parts that go with the weights, for the Trainer."""
        state = self.run_state()
        return state["scaler"] | {name: state[name] for name in _WEIGHTS_STATE if name in state}

    def scaler_state(self) -> dict[str, Any]:
        """Return the scaler's numbers, with this rank's own residuals."""
        return self._state.scaler_state(self._world, gathers=False)

    def local_steps_state(self) -> dict[str, Any]:
        local_steps = self._models.local_steps
        with self._in_save():
            return local_steps.state_dict() if local_steps else {}

    def write_run_state(self, folder: Path, **extra: Any) -> None:
        """Add our file to a checkpoint's folder, and the scale in the file that stock reads."""
        with self._in_save() as save:
            state = self.run_state() | extra
        if save.writes:
            torch.save(state, folder / manifest.STATE)
            if self._state.is_scaling:
                torch.save(self._state.numbers(), folder / _SCALER_FILE)

    # Loads

    @property
    def loads_on_host(self) -> bool:
        """Whether a card may have no room for the whole state of the optimizers."""
        return self._models.store.moves_state

    @property
    def maps_files(self) -> bool:
        """Whether to load by mmap. Windows could not replace such a file at the next save."""
        return self.loads_on_host and sys.platform != "win32"

    @contextlib.contextmanager
    def loading(
        self,
        path: Path | None,
        ranks: Ranks = "all",
        *,
        latest: Callable[[], Path | None] | None = None,
        is_latest: bool = False,
    ) -> Iterator[Path | None]:
        """Give the path from which this rank is to load. See `checkpoint_of_rank_zero`.

        Args:
            latest: Finds the checkpoint to load in the place of one whose save was cut short.
        """
        is_first = self._world.rank == 0
        comm = self._world if ranks == "all" or self._do_all_load() else SingleRank()
        while True:
            said = recovery.recover(path, is_wanted=True) if is_first and path else None
            said = comm.broadcast_object(said, 0)
            if not said:
                break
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

    def _do_all_load(self) -> bool:
        """A rank can load by itself, so no other's loss is an error here."""
        with contextlib.suppress(RingError):
            return self._models.health.arrivals(Meeting.LOAD).have_all_come
        return False

    def read_run_state(self, folder: Path) -> dict[str, Any]:
        """Load our file of a folder, and return its content. Of a stock save, take the scale."""
        if is_outdated := manifest.is_saved_over(folder):
            _log.warning(_SAVED_OVER, folder)
        saved = {} if is_outdated else read_state(folder / manifest.STATE)
        of_stock: dict[str, Any] = {"elasticity": None}
        if not saved and self._state.is_scaling and (folder / _SCALER_FILE).exists():
            of_stock["scaler"] = read_state(folder / _SCALER_FILE)
        self.load_run_state(saved or of_stock)
        return saved

    def load_run_state(self, saved: Mapping[str, Any]) -> None:
        """A part that a stock checkpoint or a front end does not have may be left out."""
        check_format("The checkpoint's lightning-rtx state", saved.get("format", FORMAT))
        if self._run.data and "elasticity" in saved:
            self._run.data.load_state_dict(saved["elasticity"])
        self._state.clear_residuals()
        if "scaler" in saved:
            self.load_scaler_state(saved["scaler"])
        self._state.steps = saved.get("steps", self._state.steps)
        self.load_weights_state(saved)
        self._models.buffers.clear()
        for model, ranges in zip(self._models, saved.get("ranges", ()), strict=False):
            qat.load_ranges(model, ranges)

    def load_weights_state(
        self, saved: Mapping[str, Any], *, is_model_loaded: bool = False
    ) -> None:
        """Load the parts that go with the weights, from a `run_state` or a `flat_run_state`."""
        for name, extension in self._run.extensions.by_name().items():
            extension.load_state_dict(saved.get(name, {}))
        if replicated := self._models.store.replicated:
            replicated.load_state_dict(saved.get("replicated_weights", {}))
            if is_model_loaded:
                replicated.restore_saved()

    def load_scaler_state(self, saved: Mapping[str, Any]) -> None:
        self._state.load_scaler_state(saved, self._world)

    def load_local_steps_state(self, saved: Mapping[str, Any]) -> None:
        if self._models.local_steps is not None:
            self._models.local_steps.load_state_dict(saved)
