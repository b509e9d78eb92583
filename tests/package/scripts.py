"""Run Python as a user would: in a new process, from another folder.

A new interpreter spends most of ten seconds on imports. `run_forked` saves them, so use the others
only where the launcher or the imports are what is tested.
"""

import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

ROOT = Path(__file__).parents[2]
START_METHOD = "spawn" if sys.platform == "win32" else "forkserver"
_TIMEOUT_SECONDS = 220


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def accelerate_launch(*arguments, **kwargs):
    """On two CPU ranks, which Accelerate starts in no other way."""
    flags = f"""--multi_gpu --num_processes 2 --num_machines 1 --mixed_precision no
        --dynamo_backend no --main_process_ip 127.0.0.1 --main_process_port {free_port()}"""
    launcher = "-m", "accelerate.commands.launch", *flags.split()
    return run_python(*launcher, *arguments, ACCELERATE_USE_CPU="1", **kwargs)


def torchrun(*arguments, **kwargs):
    flags = f"--nproc-per-node=2 --master-addr=127.0.0.1 --master-port={free_port()}"
    return run_python("-m", "torch.distributed.run", *flags.split(), *arguments, **kwargs)


def run_python(*arguments, folder, timeout=_TIMEOUT_SECONDS, **environment):
    """Everything that the program printed. It must succeed."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # not a kill, so that a launcher ends its ranks
    assert process.returncode == 0, output
    return output


def run_forked(script, *arguments, folder, ranks=None, **environment):
    """As `run_python` of a script, in a fork of the server that has done the imports.

    With `ranks`, so many copies run, with the variables that a launcher sets.
    """
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | environment
    if ranks:
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        environment |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
    places = [dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(ranks or 0)]
    argv, context = (
        [str(Path(folder, script)), *map(str, arguments)],
        multiprocessing.get_context(START_METHOD),
    )
    with tempfile.TemporaryDirectory() as logs:
        (log := Path(logs, "output")).touch()
        processes = [
            context.Process(target=_run_as_main, args=(argv, folder, environment | place, log))
            for place in places or [{}]
        ]
        codes = _exit_codes(processes)
        output = log.read_text()
    assert codes == [0] * len(processes), f"Exit codes {codes}\n{output}"
    return output


def _exit_codes(processes):
    """Runs them until all have ended or one has failed. Those that had to be killed give None."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    for process in processes:
        process.start()
    try:
        while True:
            codes = [process.exitcode for process in processes]
            running = [p.sentinel for p, code in zip(processes, codes, strict=True) if code is None]
            if any(codes) or not running or not wait(running, deadline - time.monotonic()):
                return codes
    finally:
        for process in processes:
            process.kill()
            process.join()


def _run_as_main(argv, folder, environment, log):
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    sys.path.insert(0, str(Path(argv[0]).parent))
    runpy.run_path(argv[0], run_name="__main__")
