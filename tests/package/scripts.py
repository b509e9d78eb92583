"""Run Python as a user would: in a new process, from another folder."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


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


def run_python(*arguments, folder, timeout=220, **environment):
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
