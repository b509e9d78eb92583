"""`lightning-rtx run` as a process: what passes through it, and which processes it reaches."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import lightning_rtx as rtx
from tests.package.scripts import ROOT, free_port, run_python

RUN = [sys.executable, "-m", "lightning_rtx", "run"]
STOCK = ROOT / "tests/run/stock.py"
UNUSED = "no process on this machine trained"
IS_PATCHED = "import sys; print('lightning_rtx._run.patches' in sys.modules)"


def run(*command, stdin="", **environment):
    return subprocess.run(
        [*RUN, *map(str, command)],
        input=stdin,
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=60,
    )


def test_arguments_streams_and_the_exit_status_pass_through(tmp_path):
    code = "import sys; print(input(), sys.argv[1:]); print('oops', file=sys.stderr); sys.exit(7)"
    arguments = ["--config", "x", "--help", "--", "a b", ""]
    done = run(sys.executable, "-c", code, *arguments, stdin="hello\n", TMPDIR=str(tmp_path))
    assert (done.returncode, done.stdout) == (7, f"hello {arguments}\n")
    assert done.stderr.splitlines()[0] == "oops"
    assert done.stderr.count(UNUSED) == 1
    assert list(tmp_path.iterdir()) == []


def test_a_command_that_is_not_python_gets_the_default_signals_and_the_line():
    done = run("sh", "-c", "yes | head -1; kill -TERM $$")
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "y\n")
    (line,) = done.stderr.splitlines()  # `yes` would complain, if SIGPIPE were still ignored
    assert UNUSED in line


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_command_once(send):
    code = """
import signal, sys
signal.signal(signal.SIGTERM, lambda *_: print("got it", flush=True))
print("ready", flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*RUN, sys.executable, "-c", code], start_new_session=True, **pipes) as p:
        assert p.stdout.readline() == "ready\n"
        send(p.pid, signal.SIGTERM)
        time.sleep(0.3)
        assert (p.communicate()[0], p.returncode) == ("got it\n", 0)


def test_the_users_sitecustomize_and_path_pass_through(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine'); MARK = 1")
    code = f"import sitecustomize, sys; print(sitecustomize.MARK, sys.path); {IS_PATCHED}"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    alone = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    done = run("env", f"PYTHONPATH={tmp_path}", sys.executable, "-c", code)
    assert done.stdout == alone.replace("False", "True")
    # The first line is from the `lightning-rtx` command's own Python.
    assert (
        run(sys.executable, "-c", code, PYTHONPATH=str(tmp_path)).stdout == f"mine\n{done.stdout}"
    )


@pytest.mark.parametrize("flag", ["-I", "-E"])
def test_it_reaches_a_python_that_ignores_the_path(flag):
    assert run("sh", "-c", f'"{sys.executable}" {flag} -c "{IS_PATCHED}"').stdout == "True\n"


def test_the_config_is_checked_first_and_is_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rtx.yaml").write_text("ring: {compression: int4}")
    done = run("--config", "rtx.yaml", "sh", "-c", 'cd /; cat "$LIGHTNING_RTX_CONFIG"')
    assert done.stdout == "ring: {compression: int4}"
    Path("rtx.yaml").write_text("ring: {compression: int5}")
    done = run("--config", "rtx.yaml", "echo", "started")
    assert (done.returncode, done.stdout) == (1, "")
    assert "ring.compression" in done.stderr


def test_a_command_that_cannot_run_is_an_error_as_in_a_shell():
    missing, script = run("no-such-command"), run(STOCK)
    assert (missing.returncode, script.returncode) == (127, 126)
    assert "no-such-command is not a command" in missing.stderr
    assert f"lightning-rtx run python {STOCK}" in script.stderr


def launchers():
    port, python = free_port(), sys.executable
    torchrun = f"-m torch.distributed.run --nproc-per-node=2 --master-port={port}"
    accelerate = f"""-m accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines 1
        --mixed_precision no --dynamo_backend no --main_process_port {port}"""
    return {
        "trainer": [python],
        "ddp fabric": [python, *torchrun.split()],
        "accelerate transformers": ["env", "ACCELERATE_USE_CPU=1", python, *accelerate.split()],
    }


@pytest.mark.slow
@pytest.mark.parametrize("scripts", launchers())
def test_each_front_end_sends_under_a_third_under_a_real_launcher(tmp_path, scripts):
    """On two ranks, DDP itself writes as many bytes as the gradients have."""
    command = *RUN[1:], *launchers()[scripts], STOCK, *scripts.split()
    output = run_python(*command, folder=tmp_path)
    for name in scripts.split():
        shares = re.findall(rf"{name} wrote ([\d.]+)", output)
        assert [0.25 < float(share) < 1 / 3 for share in shares] == [True, True], output
    lines = re.findall("lightning-rtx: .*", output)
    assert [" int8 ring " in line for line in lines] == [True] * len(scripts.split()), output


ON_ONE_DEVICE = """
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from tests.run import stock

class Net(stock.Net):
    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))

def fabric():
    import lightning
    fabric = lightning.Fabric(accelerator="cpu", devices=1)  # which it never launches
    model, optimizer = fabric.setup(net := Net(), stock.sgd(net))
    for batch in fabric.setup_dataloaders(stock.DataLoader(stock.data(), stock.BATCH)):
        fabric.backward(model(batch)["loss"])
        if not fabric.strategy.is_accumulating:
            optimizer.step()

steps, stock.Net = [], Net
register_optimizer_step_post_hook(lambda *_: steps.append(1))
for train in (stock.accelerate, stock.transformers, lambda: stock.trainer(devices=1), fabric):
    train()
    print("steps:", len(steps))
"""


@pytest.mark.slow
def test_a_config_acts_on_one_device_too(tmp_path):
    config = {"elasticity": {"enabled": True, "global_batch_size": 16}, "offload": {"enable": True}}
    rtx.RTXConfig(**config).save(tmp_path / "rtx.yaml")
    command = "-m", "lightning_rtx", "run", "--config", "rtx.yaml", sys.executable, "-c"
    output = run_python(*command, ON_ONE_DEVICE, folder=tmp_path, PYTHONPATH=str(ROOT))
    assert output.count("1 rank on cpu") == output.count("offload, global batch 16") == 4
    assert re.findall(r"steps: (\d+)", output) == ["3", "6", "9", "12"]
