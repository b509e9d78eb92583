"""The command that starts a program on simulated cards."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

RACE = """
import torch
values = torch.ones(2, device="cuda")
with torch.cuda.stream(torch.cuda.Stream()):
    print(values.sum().item(), torch.cuda.device_count(), torch.cuda.mem_get_info()[1] / 2**30)
"""


def run(*arguments, folder, **environment):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        [Path(__file__).with_name("run"), *arguments],
        cwd=folder,
        env={"HOME": os.environ["HOME"], "PATH": path} | environment,
        capture_output=True,
        text=True,
    )


def test_its_options_reach_a_program_in_any_folder(tmp_path):
    options = "--cards", "5", "--gib", "1.5", "--races", "warn"
    ended = run(*options, "python", "-c", RACE, folder=tmp_path)
    assert (ended.returncode, ended.stdout) == (0, "2.0 5 1.5\n"), ended.stderr
    assert "simcard: race: aten::sum reads" in ended.stderr


def test_a_program_keeps_its_exit_status_its_sitecustomize_and_its_imports(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    program = "import sys; print('torch' in sys.modules); sys.exit(7)"
    ended = run("python", "-c", program, folder=tmp_path, PYTHONPATH=str(tmp_path))
    assert (ended.returncode, ended.stdout.split()[-2:]) == (7, ["mine", "False"])


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["--cards", "0", "true"], "give 1 to 16"),
        (["--cards", "2"], "give a command"),
        (["no-such-program"], "was not found"),
    ],
)
def test_a_bad_call_is_explained(arguments, told, tmp_path):
    ended = run(*arguments, folder=tmp_path)
    assert (ended.returncode, told in ended.stderr) == (2, True)
