"""The report and the closing words of `lightning-rtx run`, around a script of plain DDP."""

import json
import sys

import pytest

from tests.package.scripts import free_port, run_python
from tests.run.test_command import run

SCRIPT = """
import os, signal, sys, time
import torch

ending = sys.argv[1]
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
assert ending != "setup"
for batch in torch.utils.data.DataLoader(torch.ones(36, 8), 3):
    time.sleep(0.1 * torch.distributed.get_rank())
    model(batch).sum().backward()
    optimizer.step()
if ending == "interrupt":
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(30)
assert ending != "error" or torch.distributed.get_rank()
"""


def train(folder, ending, report):
    (script := folder / "train.py").write_text(SCRIPT)
    ranks = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    launcher = sys.executable, "-m", "torch.distributed.run", "--monitor-interval=3", *ranks
    return run("--report", report, *launcher, script, ending, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["normal", "error", "interrupt"])
def test_a_bare_ddp_gets_its_report_however_it_ends(tmp_path, ending):
    done = train(tmp_path, ending, path := tmp_path / "new folder/report.json")
    found = json.loads(path.read_text())
    assert (done.returncode == 0, done.stdout) == (ending == "normal", "")
    assert done.stderr.count("lightning-rtx report after 12 steps on 2 ranks") == 1
    assert (found["verdict"], found["slowest_rank"], found["is_final"]) == ("straggler", 1, True)
    assert found["samples_per_second"] * found["step_ms"] == pytest.approx(6000)
    assert "no process" not in done.stderr


@pytest.mark.slow
def test_the_closing_words_are_true_of_a_run_that_fails_before_its_first_step(tmp_path):
    (path := tmp_path / "report.html").write_text("an earlier one")
    done = train(tmp_path, "setup", path)
    assert done.stderr.count("has ended before its first training step") == 1
    assert done.stderr.count(f"no process on this machine has written a report to {path}") == 1
    assert "it is installed" not in done.stderr
    assert path.read_text() == "an earlier one"


@pytest.mark.parametrize("name", ["report.txt", "folder.json", "file/report.json"])
def test_a_file_that_cannot_be_written_is_refused_before_the_command_runs(tmp_path, name):
    (tmp_path / "folder.json").mkdir()
    (tmp_path / "file").touch()
    done = run("--report", tmp_path / name, "echo", "ran")
    assert (done.returncode > 0, done.stdout) == (True, "")
    assert "is not allowed" in done.stderr


@pytest.mark.slow
def test_only_a_start_that_compiles_kernels_says_so(tmp_path):
    code = "import torch, lightning_rtx._comm as comm; comm.kernel_name(torch.device('cpu'))"
    outputs = [run_python("-c", code, folder=tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) for _ in "12"]
    assert [each.count("is compiling its kernels") for each in outputs] == [1, 0]
