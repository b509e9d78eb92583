"""What the watch on the other ranks and the comparison of the replicas add to a step."""

import threading
import time
from functools import partial

import lightning_rtx as rtx
from benchmarks import workload
from benchmarks.harness import show, take_turns
from lightning_rtx._session.replicas import EVERY_STEPS


def thread_seconds():
    threads = (each for each in threading.enumerate() if each.name in ("rtx-health", "rtx-helper"))
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in threads)


def run(options):
    training = workload.Training(partial(rtx.RTXStrategy, {}), options)
    training()
    replicas = training.trainer.strategy._session._steps.extensions.by_name()["replicas"]
    check = partial(replicas.compare, has_loaded=False)
    started, used = time.perf_counter(), thread_seconds()
    times = take_turns({"step": training, "check": check}, options)
    busy = (thread_seconds() - used) / (time.perf_counter() - started)
    training.finish()
    rows = [
        ("Comparing the replicas", 100 * times["check"] / EVERY_STEPS / times["step"]),
        ("The heartbeat and the helper threads", 100 * busy),
    ]
    show("Checks", ["", "% of a step's time"], rows)
