"""The projects' pins conflict, so they get environments of their own, over one that holds torch."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.package.scripts import ROOT

HOME = Path(os.environ.get("PROJECTS") or ROOT / ".venv-projects").absolute()
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "1", "GLOO_SOCKET_IFNAME": "lo"}
_TORCH = "torch==2.14.1 torchvision==0.29.1"


def environment(name, *installs, torch="with torchvision"):
    """`torch` may also be "ours", which the simulated cards need, or "on Python 3.12"."""
    folder = HOME / name
    if (folder / "ready").exists():
        return folder
    if torch == "on Python 3.12":
        create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
        subprocess.check_call([*create, "--prefix", folder, "python=3.12", "pytorch-cpu", "pip"])
    else:
        subprocess.check_call([sys.executable, "-m", "venv", folder])
    if name != "torch" and torch != "on Python 3.12":
        below = Path(sys.prefix) if torch == "ours" else environment("torch", _TORCH)
        (shared,), (own,) = (each.glob("lib/*/site-packages") for each in (below, folder))
        (own / "torch.pth").write_text(str(shared))
    for arguments in installs if name == "torch" else [*installs, f"--editable '{ROOT}'"]:
        install = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.check_call([*install, *shlex.split(arguments)])
    (folder / "ready").touch()
    return folder
