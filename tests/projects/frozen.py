"""Real projects, unedited, on two simulated cards that each hold a third of the base.

`make test-projects` runs this file, which other runs of pytest do not collect.
"""

import json
import os
import re
import shlex
import subprocess

import pytest
from safetensors.torch import load_file

import lightning_rtx as rtx
from tests.frozen.models import assert_same_bits, frozen
from tests.harness import exact
from tests.package.scripts import ROOT, free_port
from tests.projects.environments import OFFLINE, environment
from tests.projects.options import ENVIRONMENTS
from tests.projects.recipes import checkout

SFT = """-m trl.scripts.sft --model_name_or_path model --dataset_name data --max_steps 3
    --logging_steps 1 --per_device_train_batch_size 1 --learning_rate 1e-3 --report_to none
    --use_peft --lora_r 2 --lora_target_modules q_proj v_proj"""
IMAGES = """--pretrained_model_name_or_path model --train_data_dir data --resolution 16 --seed 0
    --train_batch_size 1 --max_train_steps 3 --learning_rate 1e-3 --mixed_precision bf16
    --validation_prompt a --validation_epochs 1 --num_validation_images 1 --rank 2
    --gradient_checkpointing"""


class Project:
    def __init__(self, python, inputs, folder):
        self.folder = folder
        self._variables = os.environ | OFFLINE | {"HF_HOME": str(folder / "cache")}
        self._variables |= {"PATH": f"{python / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        # bitsandbytes would try to compile its plain kernels.
        self._variables |= {"PYTHONPATH": str(ROOT), "TORCHDYNAMO_DISABLE": "1"}
        self._run(f"{ROOT}/tests/simcard/run python -m tests.projects.inputs {inputs}")

    def _run(self, command):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        ended = subprocess.run(
            shlex.split(command), cwd=self.folder, env=self._variables, **streams
        )
        assert not ended.returncode, ended.stdout[-20000:]
        return ended.stdout

    def train(self, name, command, config, card_bytes=2**34):
        rtx.RTXConfig(**config).save(self.folder / f"{name}.yaml")
        return self._run(
            f"""{ROOT}/tests/simcard/run --cards 2 --gib {card_bytes / 2**30} lightning-rtx run
            --config {name}.yaml python -m torch.distributed.run --nproc-per-node 2 --master-addr
            127.0.0.1 --master-port {free_port()} {command} --output_dir {name}"""
        )

    def compare(self, command, card_bytes, weights):
        outputs = [
            self.train("resident", command, exact()),
            self.train("offloaded", command, frozen(resident_gib="auto"), card_bytes),
        ]
        assert "GiB of frozen weights" in outputs[1]
        saved = (load_file(self.folder / name / weights) for name in ("offloaded", "resident"))
        assert_same_bits(*saved)
        return outputs


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("flags", "bits"), [("", 32), ("--load_in_4bit", 4.5)], ids=["LoRA", "QLoRA"]
)
def test_trl(flags, bits, tmp_path):
    project = Project(ENVIRONMENTS["text"](), "large_sft", tmp_path)
    values = (tmp_path / "model/model.safetensors").stat().st_size / 4
    project.compare(f"{SFT} {flags}", values * bits / 8 / 3, "adapter_model.safetensors")
    states = (
        tmp_path / name / "checkpoint-3/trainer_state.json" for name in ("offloaded", "resident")
    )
    histories = (json.loads(path.read_text())["log_history"] for path in states)
    found, expected = ([row["loss"] for row in history] for history in histories)
    assert (len(found), found) == (3, expected)


@pytest.mark.timeout(1800)
def test_diffusers(tmp_path):
    script = checkout("DIFFUSERS") / "examples/text_to_image/train_text_to_image_lora.py"
    packages = "diffusers==0.43.0 peft==0.22.0 datasets==5.2.0 tensorboard"
    python = environment("images", "--no-deps torchvision==0.28.0", packages, torch="ours")
    project = Project(python, "large_stable_diffusion", tmp_path)
    in_bf16 = sum(path.stat().st_size for path in tmp_path.glob("model/*/*.safetensors")) / 2
    outputs = project.compare(f"{script} {IMAGES}", in_bf16 / 3, "pytorch_lora_weights.safetensors")
    found, expected = (dict(re.findall(r"\| (\d)/3 \[[^\]]*loss=([\d.]+)", o)) for o in outputs)
    assert (len(found), found) == (3, expected)
