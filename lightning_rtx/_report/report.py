"""`Report`: one run's times, and when they are shown."""

import contextlib
import importlib
import json
import logging
import multiprocessing.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_rtx._comm import Lap, laps
from lightning_rtx._config.storage import replacing
from lightning_rtx._report import text
from lightning_rtx._report.steps import StepTimer, samples_in
from lightning_rtx._report.summary import Counters, Setup, summarise
from lightning_rtx._report.timeline import PARTS, Row, Timeline

_EARLY_STEPS = 100
_METRICS = ["rtx/compute_ms", *(f"rtx/{part}_wait_ms" for part in PARTS[1:])]
_log = logging.getLogger("lightning_rtx")


class Report:
    """Every rank has one, and the first shows it. It ends without a word to the other ranks.

    The caller carries each rank's rows to all, from `take_row` to `add_rows`.

    Args:
        owner: The report closes by itself when this object is collected, or the process ends.
    """

    def __init__(self, setup: Setup, device: torch.device, owner: object) -> None:
        self.timer, self._setup = StepTimer(device), setup
        self._timeline, self._counters, self._steps = Timeline(setup.ranks), Counters(), 0
        self._path = setup.config.report.file
        if self._path and self._path.suffix.lower() == ".html" and not setup.rank:
            with _harmlessly():  # matplotlib may start a thread, which at exit it cannot
                importlib.import_module("lightning_rtx._report.page")
        # Unlike `atexit`, this also runs in a process that `multiprocessing` has forked.
        self.close = multiprocessing.util.Finalize(owner, self._close, exitpriority=0)

    def before_forward(self, inputs: object) -> None:
        laps.switch(Lap.COMPUTE)
        if not self.timer.batches:
            self.timer.called_samples += samples_in(inputs)

    def end_step(self, counters: Counters) -> None:
        self._counters, self._steps = counters, self._steps + 1
        self.timer.end_step()
        laps.switch(Lap.BETWEEN)
        if self._steps == _EARLY_STEPS:
            with _harmlessly():
                self._show(is_final=False)

    def take_row(self) -> Row:
        """Give the oldest step of this rank that the others have yet to get, or an empty row."""
        return self.timer.unsent.popleft() if self.timer.unsent else Row()

    def add_rows(self, rows: Sequence[Sequence[float]]) -> None:
        """Take one row of each rank."""
        scale, skipped = self._counters.loss_scale, self._counters.skipped_steps or 0
        for rank, row in enumerate(map(Row._make, rows)):
            if row.number:
                self._timeline.add(rank, row, scale, skipped)

    @property
    def metrics(self) -> dict[str, float]:
        """The parts of the latest step that all ranks have timed."""
        if (step := self._timeline.latest) is None:
            return {}
        found = {name: 1000 * seconds for name, seconds in zip(_METRICS, step.split, strict=True)}
        return found | {"rtx/step_ms": 1000 * sum(step.split)}

    def keep_own_rows(self) -> None:
        """Go by this rank's times alone, where the others' cannot be had."""
        if self._timeline.latest is None:
            self._timeline = Timeline(1)
        while self.timer.unsent:
            self.add_rows([self.take_row()])

    def _close(self) -> None:
        with _harmlessly():
            self.timer.close()
            if self._timeline.latest is None:
                self.keep_own_rows()
            if self._steps:
                self._show(is_final=True)

    def _show(self, *, is_final: bool) -> None:
        if self._setup.rank:
            return
        summary = summarise(self._setup, self._timeline, self._steps, self._counters)
        lines = text.lines(summary, "after" if is_final else "so far, after")
        if self._setup.config.report.enable:
            with _harmlessly():
                print("\n".join(lines), file=sys.stderr, flush=True)
        if self._path:
            _write(self._path, text.as_data(summary, is_final=is_final), lines)


@contextlib.contextmanager
def _harmlessly() -> Iterator[None]:
    """A full disk or a failed card must not end a run here, nor hide the error that has."""
    try:
        yield
    except Exception as error:
        _log.warning("lightning-rtx: the report could not be made: %r", error)


def samples_of_call(args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """The argument of a forward that holds its samples."""
    return args[0] if args else kwargs


def _write(path: Path, data: dict[str, Any], lines: Sequence[str]) -> None:
    if path.suffix.lower() == ".json":
        content = json.dumps(data, indent=1) + "\n"
    else:
        from lightning_rtx._report.page import page  # which imports matplotlib

        content = page(data, lines)
    with replacing(path.resolve()) as file:
        file.write(content.encode())
