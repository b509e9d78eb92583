"""How near the closing report's estimate for DDP is to a real run, and what the report costs."""

import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch.distributed as dist
import wrapt

import lightning_rtx as rtx
from benchmarks import workload
from benchmarks.harness import clock, show
from benchmarks.step import Peer
from lightning_rtx._comm.laps import Laps
from lightning_rtx._report import Report
from lightning_rtx._session.reporting import Reporting

ENTRIES = [
    (Reporting, "report"),
    (Reporting, "after_decision"),
    (Reporting, "after_step"),
    (Report, "before_forward"),
    (Laps, "_stamp"),
]


def step_seconds(training, steps):
    """They cannot take turns, since the report would count the other's time."""
    training()
    return statistics.mean(clock(training) for _ in range(steps))


def run(options):
    spent = []

    def timed(function, _, args, kwargs):
        started = time.perf_counter()
        result = function(*args, **kwargs)
        spent.append(time.perf_counter() - started)
        return result

    with tempfile.TemporaryDirectory() as folder:
        config = {"report": {"path": (path := Path(folder, "report.json"))}}
        (ours := workload.Training(partial(rtx.RTXStrategy, config), options))()
        for owner, name in ENTRIES:
            wrapt.wrap_function_wrapper(owner, name, timed)
        seconds = step_seconds(ours, options.rounds)
        cost = sum(spent) / (options.rounds + 1) / seconds
        for owner, name in ENTRIES:
            setattr(owner, name, getattr(owner, name).__wrapped__)
        ours.finish()
        estimate = (
            json.loads(path.read_text())["estimated_ddp_step_ms"] if not dist.get_rank() else 0
        )
    real = 1000 * step_seconds(stock := workload.Training(partial(Peer, None), options), 5)
    stock.finish()
    columns = ["DDP's ms, estimated", "measured", "ratio", "the report's % of a step"]
    show("The closing report", columns, [(float(estimate), real, estimate / real, 100 * cost)])
