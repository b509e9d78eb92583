"""Train real projects, unedited, under stock DDP and under `lightning-rtx run`.

`make test-projects` runs this file, which other runs of pytest do not collect.
"""

import csv
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.package.scripts import ROOT, free_port
from tests.projects.environments import OFFLINE, ON_CPU, environment

REQUIREMENTS = {
    "trl": ["trl==1.20.0 peft==0.22.0"],
    "diffusers": ["diffusers==0.43.0 datasets==5.2.0 tensorboard"],
    "litgpt": ["litgpt==0.5.13 tokenizers==0.22.2 requests"],
    "chemprop": ["chemprop==2.3.1"],
    # It never imports torchaudio, which would bring another torch.
    "yoyodyne": ["jsonargparse[signatures] maxwell omegaconf wandb", "--no-deps yoyodyne==0.5.27"],
}


class Shell:
    """Runs a project's commands in one folder, each behind `prefix`."""

    def __init__(self, name, folder, prefix):
        path = environment(name, *REQUIREMENTS[name]) / "bin"
        self.variables = os.environ | OFFLINE | ON_CPU | {"HF_HOME": str(folder / "cache")}
        self.variables["PATH"] = f"{path}{os.pathsep}{os.environ['PATH']}"
        self.folder, self.prefix, self.output = folder, "", ""
        folder.mkdir()
        self(f"python -m tests.projects.inputs {name}", PYTHONPATH=str(ROOT))
        self.prefix = prefix

    def __call__(self, command, **variables):
        done = subprocess.run(
            shlex.split(f"{self.prefix} {command}"),
            cwd=self.folder,
            env=self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.output += done.stdout
        assert done.returncode == 0, done.stdout
        return done.stdout

    def column(self, name):
        """A metric from the one log that Lightning's `CSVLogger` has written."""
        (path,) = self.folder.rglob("metrics.csv")
        rows = csv.DictReader(path.read_text().splitlines())
        return [float(row[name]) for row in rows if row[name]]


def two_ranks():
    return f"""--multi_gpu --num_processes 2 --num_machines 1 --mixed_precision no
        --dynamo_backend no --main_process_ip 127.0.0.1 --main_process_port {free_port()}"""


def trl(shell):
    """Its adapters are so small that by default they would travel exact."""
    (config := shell.folder / "rtx.yaml").write_text("ring: {compression: int8}")
    shell.variables["LIGHTNING_RTX_CONFIG"] = str(config)
    shell(f"""trl sft {two_ranks()} --model_name_or_path model --dataset_name data --output_dir out
        --use_peft --lora_r 16 --lora_target_modules all-linear --learning_rate 3e-3 --use_cpu
        --bf16 false --num_train_epochs 2 --per_device_train_batch_size 2 --logging_steps 5
        --gradient_accumulation_steps 2 --report_to none""")
    (path,) = shell.folder.glob("out/checkpoint-*/trainer_state.json")
    return [row["loss"] for row in json.loads(path.read_text())["log_history"] if "loss" in row]


def diffusers(shell):
    script = Path(os.environ["DIFFUSERS"], "examples/unconditional_image_generation")
    # The script sets no seed, so a `sitecustomize` of the user's own does.
    (shell.folder / "sitecustomize.py").write_text("import torch; torch.manual_seed(0)")
    output = ""
    for epochs in (3, 6):
        output += shell(
            f"""accelerate launch {two_ranks()}
            '{script.absolute()}/train_unconditional.py' --train_data_dir data --output_dir out
            --model_config_name_or_path model --resolution 16 --train_batch_size 2 --use_ema
            --num_epochs {epochs} --lr_warmup_steps 2 --checkpointing_steps 24 --eval_batch_size 1
            --ddpm_num_inference_steps 1 --resume_from_checkpoint latest""",
            PYTHONPATH=str(shell.folder),
        )
    assert "Resuming from checkpoint checkpoint-24" in output
    by_step = dict(pair[::-1] for pair in re.findall(r"loss=([\d.]+),[^\]]* step=(\d+)", output))
    assert len(by_step) == 48
    return list(map(float, by_step.values()))


def litgpt(shell):
    """It asks for FSDP on several devices. With two nodes from Fabric's variable, it gets DDP."""
    port = free_port()
    command = """litgpt finetune_full model --data JSON --data.json_path data.json
        --data.val_split_fraction 0.1 --data.num_workers 0 --precision 32-true --train.epochs 2
        --train.global_batch_size 4 --train.micro_batch_size 2 --train.lr_warmup_steps 2
        --eval.max_new_tokens 2"""
    ranks = f"for rank in 1 0; do NODE_RANK=$rank {' '.join(command.split())} & done"
    shell(
        f"bash -c '{ranks}; wait -n && wait -n'",
        LT_NUM_NODES="2",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
    )
    return shell.column("loss")


def chemprop(shell):
    shell("""chemprop train --data-path data.csv --task-type regression --output-dir out
        --epochs 6 --batch-size 16 --accelerator cpu --devices 2 --pytorch-seed 0""")
    return shell.column("train_loss_epoch")


def yoyodyne(shell):
    """It is a LightningCLI application, with a subclass of the Trainer."""
    shell("""yoyodyne fit --seed_everything 0 --model yoyodyne.models.LSTMModel
        --model.decoder_hidden_size 128 --model.source_encoder yoyodyne.models.modules.LSTMEncoder
        --model.source_encoder.hidden_size 64 --data.train data.tsv --data.val data.tsv
        --data.model_dir out --data.batch_size 8 --data.max_target_length 8 --trainer.max_epochs 5
        --trainer.logger CSVLogger --trainer.accelerator cpu --trainer.devices 2""")
    return shell.column("train_loss")


def loopback_bytes():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("train", [trl, diffusers, litgpt, chemprop, yoyodyne])
def test_a_project_matches_ddps_loss_and_sends_less(train, tmp_path):
    if train is diffusers and not os.environ.get("DIFFUSERS"):
        pytest.skip("its examples are not on PyPI: set DIFFUSERS to a checkout of diffusers")
    losses, sent = [], []
    for side, prefix in [("stock", ""), ("ours", "lightning-rtx run")]:
        shell = Shell(train.__name__, tmp_path / side, prefix)
        before = loopback_bytes()
        losses.append(train(shell))
        sent.append(loopback_bytes() - before)
    stock, ours = losses
    worst = max(abs(found / expected - 1) for found, expected in zip(ours, stock, strict=True))
    print(
        f"\n{train.__name__}: loss {stock[0]:.4f} to {stock[-1]:.4f} under DDP, and to "
        f"{ours[-1]:.4f} here; {worst:.2%} apart at most; {sent[0] / sent[1]:.2f} times fewer bytes"
    )
    assert stock[-1] < stock[0]
    assert worst < 0.02
    assert sent[1] < sent[0] / 2
    lines = re.findall("lightning-rtx: .*", shell.output)
    assert lines
    assert all("2 ranks on cpu, int8 ring" in line for line in lines)
