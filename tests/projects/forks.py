"""Import a project once, and then run each command of the standard input on two forked ranks.

It runs in the project's Python. The arguments are the modules to import. A line of input is a job
in JSON, and a line of output has its ranks' exit codes.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import sys
import time

_LIMIT_SECONDS = 150


def run_rank(job, rank):
    log = os.open(job["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    os.chdir(job["folder"])
    os.environ.update(job["variables"], RANK=str(rank), LOCAL_RANK=str(rank))
    sys.argv = job["command"]
    if sys.argv[0].endswith(".py"):
        sys.path.insert(0, os.path.dirname(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def exit_codes(ranks):
    """A rank that has to be killed gives None."""
    codes, deadline = dict.fromkeys(ranks), time.monotonic() + _LIMIT_SECONDS
    running = set(ranks)
    while running and time.monotonic() < deadline:
        time.sleep(0.02)
        for pid in list(running):
            found, status = os.waitpid(pid, os.WNOHANG)
            if found:
                running.remove(pid)
                codes[pid] = os.waitstatus_to_exitcode(status)
    for pid in running:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    return list(codes.values())


def import_ours():
    """The package loads these at their first use, which takes longer than a run."""
    for name in ("_session", "_comm.codecs.cpu_kernels", "accelerate", "transformers"):
        importlib.import_module(f"lightning_rtx.{name}")


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for name in ["torch._dynamo", *sys.argv[1:]]:
        importlib.import_module(name)
    if os.environ.get("LIGHTNING_RTX_RUN"):
        import_ours()
    gc.freeze()
    for job in map(json.loads, sys.stdin):
        ranks = []
        for rank in range(2):
            ranks.append(os.fork())
            if not ranks[-1]:
                return run_rank(job, rank)  # so the process ends in order, as a script's does
        print(json.dumps(exit_codes(ranks)), file=answers, flush=True)


if __name__ == "__main__":
    main()
