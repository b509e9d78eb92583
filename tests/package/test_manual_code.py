"""The manual's code runs. A reader's own model and data are called as in `YOURS`."""

import re
import shlex
import subprocess

import pytest
import typer.main
from typer.testing import CliRunner

from lightning_rtx._cli import app
from tests.package.scripts import ROOT, run_forked, run_python
from tests.package.test_manual import FOR_CONTRIBUTORS, PAGES

YOURS = """
import lightning, torch

torch.manual_seed(0)
dataset = [{"inputs": torch.randn(40), "labels": torch.tensor(i % 4)} for i in range(64)]
loader = torch.utils.data.DataLoader(dataset, 8)

class MyNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = torch.nn.Linear(40, 40), torch.nn.Linear(40, 4)

    def forward(self, batch):
        logits = self.head(self.backbone(batch["inputs"]))
        return torch.nn.functional.cross_entropy(logits, batch["labels"])

class MyModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = torch.nn.Linear(40, 40), torch.nn.Linear(40, 4)

    def forward(self, inputs):
        return self.head(self.backbone(inputs))

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch["inputs"]), batch["labels"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
"""
FOR_TRANSFORMERS = """
import transformers
sizes = {"vocab_size": 50, "n_embd": 32, "n_layer": 1, "n_head": 2}
pretrained = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
arguments = transformers.TrainingArguments("out", use_cpu=True, max_steps=2, report_to=[])
tokens = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 32
"""


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES + FOR_CONTRIBUTORS
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


def test_every_block_is_of_a_kind_that_is_tested():
    kinds = {
        kind for page in PAGES for kind in re.findall(r"^```(\w*)", page.read_text(), re.M)[::2]
    }
    assert kinds == {"python", "sh", "yaml", "text"}


@pytest.mark.slow
@pytest.mark.parametrize("code", blocks("python"))
def test_python_code_runs_on_two_ranks(code, tmp_path):
    (tmp_path / "yours.py").write_text(YOURS + FOR_TRANSFORMERS * ("pretrained" in code))
    names = sorted(
        set(
            re.findall(
                r"\b(?:My(?:Module|Network)|dataset|loader|pretrained|arguments|tokens)\b", code
            )
        )
    )
    (tmp_path / "script.py").write_text("".join(f"from yours import {n}\n" for n in names) + code)
    if "__main__" in code:  # it starts its own ranks
        assert "agree at every step" in run_python("script.py", folder=tmp_path)
        return
    output = run_forked("script.py", folder=tmp_path, ranks=2, ACCELERATE_USE_CPU="1")
    trains = re.search(r"\.(fit|train)\(|(accelerator|fabric)\.backward", code)
    assert ("lightning-rtx: 2 ranks" in output) == bool(trains)


def commands():
    lines = (
        line for each in blocks("sh") for line in each.values[0].replace("\\\n", "").splitlines()
    )
    return [shlex.join(words) for line in lines if (words := shlex.split(line, comments=True))]


@pytest.mark.parametrize("line", dict.fromkeys(commands()))
def test_commands_run_or_at_least_parse(line, tmp_path, monkeypatch):
    """Those that need a reader's own script, machines or much time have tests of their own."""
    words = [word for word in shlex.split(line) if not re.fullmatch(r"[A-Z_]+=\S+", word)]
    (tmp_path / "rtx.yaml").write_text("elasticity: {enabled: true, global_batch_size: 64}")
    (tmp_path / "ds_config.json").write_text('{"train_batch_size": 64}')
    monkeypatch.chdir(tmp_path)
    ours = next(
        (words[i + 1 :] for i, w in enumerate(words) if re.fullmatch("lightning.rtx", w)), None
    )
    if ours and ours[0] == "plan":
        assert CliRunner().invoke(app, ours).exit_code == 0
    elif ours:
        typer.main.get_command(app).commands[ours[0]].make_context(ours[0], ours[1:])
    elif words[0] == "tests/simcard/run":
        assert all((ROOT / word).exists() for word in words if "/" in word)
    elif words[0] == "make":
        subprocess.run(["make", "--dry-run", words[1]], cwd=ROOT, check=True, capture_output=True)
    elif words[:2] == ["python", "-m"]:
        assert (ROOT / words[2].replace(".", "/")).with_suffix(".py").exists()
    else:
        assert words[:2] in (["pip", "install"], ["accelerate", "launch"])
