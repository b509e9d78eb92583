"""Train real projects, unedited, with each option, beside stock DDP. See CONTRIBUTING.md.

`make test-projects` runs this file, which other runs of pytest do not collect.
"""

import contextlib
import json
import os
import re
import shlex
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lightning_rtx as rtx
from tests.compare import error
from tests.harness import exact, sharded
from tests.package.scripts import ROOT, free_port
from tests.projects.environments import OFFLINE, ON_CPU, environment
from tests.projects.recipes import PROJECTS

TEXT = "trl==1.20.0 peft==0.22.0 datasets==5.2.0 bitsandbytes==0.51.0"
VISION = "diffusers==0.43.0 peft==0.22.0 datasets==5.2.0 tensorboard timm==1.0.32"
ENVIRONMENTS = {
    "text": partial(environment, "text", f"{TEXT} sentence-transformers==6.3.0", torch="ours"),
    "text-3.12": partial(environment, "text-3.12", TEXT, torch="on Python 3.12"),
    "vision": partial(environment, "vision", VISION),
    "llamafactory": partial(environment, "llamafactory", "llamafactory==0.9.5"),
}
ELASTIC = {"enabled": True, "global_batch_size": 8}
OPTIONS = {  # the config, its word in the start line, and how far a loss and the weights may be off
    "default": ({}, "int8 ring", 0.02, 0.2),
    "o2": (exact(amp={"enable": True, "dtype": "bf16", "level": "o2"}), "level o2", 0.05, 0.3),
    "stage 1": (sharded(1), "stage 1", 1e-3, 1e-2),
    "stage 2": (sharded(2), "stage 2", 1e-3, 1e-2),
    "stage 3": (sharded(3), "stage 3", 1e-3, 1e-2),
    "offload": (exact(offload={"enable": True}), "offload", 1e-3, 1e-2),
    "frozen": (exact(offload={"frozen": True}), "frozen weights", 1e-3, 1e-2),
    # These three take the samples in another order, or are another algorithm.
    "elasticity": (exact(elasticity=ELASTIC), "global batch 8", None, 0.5),
    "shares": (exact(elasticity=ELASTIC | {"shares": [3, 1]}), "shares 6 + 2", None, 0.5),
    "local steps": (exact(local_steps={"enable": True, "every": 2}), "local steps", None, 0.5),
}
REFUSED = {
    (project, option): "cannot act on a bare DistributedDataParallel"
    for project in ("timm", "nanoGPT")
    for option in OPTIONS.keys() - {"default", "frozen"}
} | {
    ("diffusers LoRA", "shares"): "Give gradient_accumulation_steps=2",
    ("diffusers DreamBooth", "shares"): "Give gradient_accumulation_steps=2",
    ("sentence-transformers", "shares"): "cannot be re-batched",
    ("TRL GRPO", "shares"): "gathers a row for each sample",
}


class FailedError(Exception):
    """It holds the ranks' exit codes and their output."""


class Runs:
    """A project's inputs, and two servers that fork its ranks: a stock one, and one under `run`."""

    def __init__(self, project, folder, stack):
        self.project, self.folder, self.output = project, folder, ""
        path = ENVIRONMENTS[project.environment]() / "bin"
        variables = os.environ | OFFLINE | {"HF_HOME": str(folder / "cache")}
        variables |= {"PATH": f"{path}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
        inputs = ["python", "-m", "tests.projects.inputs", project.inputs]
        subprocess.check_call(inputs, cwd=folder, env=variables)
        variables |= {"GLOO_SOCKET_IFNAME": "lo"} if project.has_cards else ON_CPU
        if not project.has_cards:  # an older Accelerate says "cpu:0", to which stock cannot load
            variables["ACCELERATE_TORCH_DEVICE"] = "cpu"
        cards = [ROOT / "tests/simcard/run", "--cards", "2"] if project.has_cards else []
        forks = ["python", "-m", "tests.projects.forks", *project.modules.split()]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._stock, self._ours = (
            stack.enter_context(subprocess.Popen([*cards, *prefix, *forks], env=variables, **pipes))
            for prefix in ([], ["lightning-rtx", "run"])
        )

    def train(self, name, config):
        """With a config of None, it runs under stock. Gives the losses and the final weights."""
        (folder := self.folder / name.replace(" ", "-")).mkdir()
        variables = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        if config is not None:
            rtx.RTXConfig(**config).save(path := self.folder / f"{name}.yaml")
            variables["LIGHTNING_RTX_CONFIG"] = str(path)
        server, self.output = self._stock if config is None else self._ours, ""
        losses, weights = self.project.recipe(partial(self._run, server, folder, variables), folder)
        return losses, load_file(weights) if isinstance(weights, Path) else weights

    def _run(self, server, folder, variables, command):
        (log := folder.with_suffix(".log")).write_text("")
        job = {"command": shlex.split(command), "folder": str(folder), "log": str(log)}
        job["variables"] = variables | {"MASTER_PORT": str(free_port())}
        print(json.dumps(job), file=server.stdin, flush=True)
        codes, output = json.loads(server.stdout.readline()), log.read_text()
        self.output += output
        if codes != [0, 0]:
            raise FailedError(f"Exit codes {codes}\n{output[-6000:]}")
        return output


@pytest.fixture(scope="module", params=PROJECTS)
def project(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        runs = Runs(PROJECTS[request.param], tmp_path_factory.mktemp("project"), stack)
        yield request.param, runs, runs.train("stock", None)


def flat(weights, names):
    return torch.cat([weights[name].float().flatten() for name in names])


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_acts_rightly_or_is_refused_before_any_work(project, option):
    name, runs, (expected_losses, expected) = project
    config, word, loss_gap, weights_gap = OPTIONS[option]
    if reason := REFUSED.get((name, option)):
        with pytest.raises(FailedError, match=r"Exit codes \[1, 1\]"):
            runs.train(option, config)
        assert len(re.findall(f"ConfigError: .*{reason}", runs.output)) == 2
        assert not list(runs.folder.glob(f"{option.replace(' ', '-')}/**/checkpoint*"))
        return
    losses, weights = runs.train(option, config)
    assert word in re.search(r"lightning-rtx: 2 ranks.*", runs.output)[0]
    assert len(losses) == len(expected_losses) > 1
    if loss_gap is not None:
        assert losses == pytest.approx(expected_losses, rel=loss_gap, abs=loss_gap / 10)
    assert sum(losses) == pytest.approx(sum(expected_losses), rel=0.3, abs=0.1)
    assert {n: w.shape for n, w in weights.items()} == {n: w.shape for n, w in expected.items()}
    assert error(flat(weights, expected), flat(expected, expected)) < weights_gap
