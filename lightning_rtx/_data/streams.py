"""Keep the place in a loader that cannot be re-batched, but that has a `state_dict`."""

import copy
import io
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

_MOST_PREFETCHED = 3


def has_state(source: object) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


@dataclass
class _Pass:
    """One pass over the loader. Counts are of its batches, from the epoch's start."""

    epoch: int
    steps: int
    first: int
    """The count at which the stream was at its own start."""
    states: deque[tuple[int, Any]] = field(default_factory=deque)
    """The state after each of the latest batches, since front ends fetch ahead of training."""
    total: int | None = None
    """It is known once the loader has ended."""
    final_state: Any = None


class Stream:
    """Follows this rank's passes over such a loader, and starts the next at a saved place.

    The state is the loader's, or else its dataset's. A dataset's state is out of reach in a worker
    process, so there a resume reads the epoch's earlier batches again and drops them.

    Args:
        per_step: How many of the loader's batches make a step.
    """

    def __init__(self, loader: Any, dataset: Any, per_step: int) -> None:
        self._loader, self._dataset, self._per_step = loader, dataset, per_step
        is_at_hand = has_state(dataset) and not getattr(loader, "num_workers", 0)
        self._source = loader if has_state(loader) else dataset if is_at_hand else None
        self._latest: _Pass | None = None
        self._trained: _Pass | None = None
        self._start, self._saved = (0, 0), dict[str, Any]()
        self._has_loaded = False

    def seek(self, position: tuple[int, int], saved: Mapping[str, Any] | None = None) -> None:
        """Without `saved`, the stream starts from its beginning, and only the counts go on."""
        self._start, self._saved = position, dict(saved or {})
        self._latest = self._trained = None

    def wrap_iterator(self, start: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        """Make one pass. Until a step has been taken, each begins at the place that was sought."""
        epoch, steps = (self._trained.epoch + 1, 0) if self._trained else self._start
        saved, count = {} if self._trained else self._saved, steps * self._per_step
        current = _Pass(epoch, steps, saved.get("first", count))
        sampler = getattr(self._loader, "sampler", None)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
        for count, batch in enumerate(self._batches(start, saved, count), count + 1):  # noqa: B020
            current.states.append((count, self._source_state()))
            if len(current.states) > self._per_step * _MOST_PREFETCHED + 1:
                current.states.popleft()
            self._latest = current
            yield batch
        current.total, current.final_state = count, self._source_state()
        if steps and not current.states:  # it was saved at the epoch's last step
            self._trained = current

    def _batches(
        self, start: Callable[[], Iterable[Any]], saved: Mapping[str, Any], count: int
    ) -> Iterator[Any]:
        self._clear_loaded_state()
        if saved.get("dataset_epoch") is not None:
            self._dataset.set_epoch(saved["dataset_epoch"])
        if saved.get("state") is None or self._source is None:
            yield from itertools.islice(start(), count - saved.get("first", count), None)
            return
        self._source.load_state_dict(copy.deepcopy(saved["state"]))
        self._has_loaded, is_empty = True, True
        for batch in start():
            is_empty = False
            yield batch
        if is_empty and not count:  # the state is of the end of the epoch before
            self._clear_loaded_state()
            yield from start()

    def _clear_loaded_state(self) -> None:
        """A stream of `datasets` would start each later pass from the loaded state too."""
        is_theirs = any(c.__module__.startswith("datasets.") for c in type(self._dataset).__mro__)
        if self._has_loaded and is_theirs and has_state(self._dataset):
            self._dataset.load_state_dict(None)
        self._has_loaded = False

    def _source_state(self) -> Any:
        return None if self._source is None else copy.deepcopy(self._source.state_dict())

    def note_training(self, steps: int = 1) -> None:
        """Count steps towards the pass that gave the latest batch."""
        if self._latest:
            self._trained = self._latest
            self._trained.steps += steps

    @property
    def position(self) -> tuple[int, int]:
        """An epoch, and the steps of it that are done."""
        done = self._trained
        if done is None:
            return self._start
        is_over = done.total is not None and done.steps * self._per_step >= done.total
        return (done.epoch + 1, 0) if is_over else (done.epoch, done.steps)

    def state_at(self, position: tuple[int, int]) -> dict[str, Any]:
        """What `seek` needs to come back there. It loads with `weights_only=True`."""
        done = self._trained
        if done is None or position == self._start:
            return self._saved
        if not position[1]:
            return {"state": _storable(done.final_state)}
        count, epoch = position[1] * self._per_step, getattr(self._dataset, "epoch", None)
        has_epoch = hasattr(self._dataset, "set_epoch") and isinstance(epoch, int)
        return {
            "state": _storable(dict(done.states).get(count)),
            "first": done.first,
            "dataset_epoch": epoch if has_epoch else None,
        }


def _storable(state: Any) -> Any:
    """The state, or None if a checkpoint with it would not load with `weights_only=True`."""
    try:
        buffer = io.BytesIO()
        torch.save(state, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        return None
    return state
