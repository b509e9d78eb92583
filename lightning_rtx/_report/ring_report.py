"""Report on a loop of plain DDP, of which we see only the forward and the exchange."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_rtx._comm import Lap, RingEngine, gradient_bytes, laps
from lightning_rtx._comm.hook import BucketReducer
from lightning_rtx._compat.distributed import reduced_parameters
from lightning_rtx._compat.hooks import RunHook, before_calls
from lightning_rtx._compat.modules import outside_compiled_code
from lightning_rtx._config import RTXConfig
from lightning_rtx._report.link import measure_link
from lightning_rtx._report.report import Report, samples_of_call
from lightning_rtx._report.summary import Counters, Setup
from lightning_rtx._report.timeline import Row

_ROWS = 16
"""The steps whose times travel in one message, after the first so many."""


class RingReport:
    """Takes each exchange of a ring's first model for a step.

    `state` gives the loss scale and the skipped steps, if a scaler of ours knows them.
    """

    def __init__(
        self, config: RTXConfig, engine: RingEngine, model: DistributedDataParallel
    ) -> None:
        self.state: Callable[[], tuple[float, int | None]] = lambda: (1.0, None)
        self._engine, self._steps = weakref.ref(engine), 0
        engine.open_host_group()
        comm, nbytes = engine.comm, gradient_bytes(reduced_parameters(model))
        name, rate = type(model.module).__name__, measure_link(comm, model.device, nbytes)
        setup = Setup(config, comm.rank, comm.size, model.device.type, name, nbytes, rate)
        self.report, self._before = Report(setup, model.device, self), engine.stats
        hook = outside_compiled_code(functools.partial(_before_forward, self.report))
        before_calls(model, hook, with_kwargs=True)
        _follow_optimizers()

    def after_exchange(self) -> None:
        engine = self._engine()
        assert engine is not None
        comm, report, sent = engine.host_comm, self.report, engine.stats - self._before
        self._steps += 1
        if not comm.has_gloo:  # between machines, a message would make the host wait for the card
            report.keep_own_rows()
        elif self._steps <= _ROWS or not self._steps % _ROWS:
            mine = [number for _ in range(_ROWS) for number in report.take_row()]
            ranks, width = comm.all_gather_known(mine), len(Row._fields)
            for start in range(0, len(mine), width):
                report.add_rows([theirs[start : start + width] for theirs in ranks])
        report.end_step(Counters(sent.bytes_sent, sent.bytes_uncompressed, *self.state()))


def report_on_ring(
    config: RTXConfig,
    engine: RingEngine,
    model: DistributedDataParallel,
    reducer: BucketReducer | None,
) -> RingReport | None:
    """Begin the report, if it is on and this is the ring's first model. All ranks call this.

    The result lives as long as the model.
    """
    engine.require_same({"report.enable": config.report.is_on}, model.device)
    if not (reducer and config.report.is_on and engine.model_count == 1):
        return None
    found = RingReport(config, engine, model)
    reducer.after_exchange = found.after_exchange
    return found


def _before_forward(report: Report, _: object, args: Any, kwargs: Any) -> None:
    if torch.is_grad_enabled():
        report.before_forward(samples_of_call(args, kwargs))


@functools.cache
def _follow_optimizers() -> None:
    """The time from a backward to the end of the optimizer's step is no wait for data."""
    register_optimizer_step_post_hook(RunHook(outside_compiled_code(_after_optimizer)))


def _after_optimizer(*_: object) -> None:
    laps.recount(Lap.BETWEEN, Lap.COMPUTE)
    laps.switch(Lap.BETWEEN)
