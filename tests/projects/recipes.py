"""How each project trains for six steps with a save and an evaluation, and resumes from that save.

A recipe takes a function that runs a command on two ranks and gives its output, and the folder in
which that runs. It gives the losses of both runs, and the file with the final weights.
"""

import csv
import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

STEPS = """--max_steps 6 --save_steps 3 --eval_strategy steps --eval_steps 3 --logging_steps 1
    --per_device_train_batch_size 4 --learning_rate 1e-3 --bf16 false --report_to none"""
TRL = f"--model_name_or_path ../model --dataset_name ../data --output_dir out --use_cpu {STEPS}"
LORA = "--use_peft --lora_r 8 --lora_dropout 0 --lora_target_modules all-linear"


class Project(NamedTuple):
    recipe: Callable
    inputs: str
    environment: str
    modules: str
    """Those that are slow to import."""
    has_cards: bool = False
    """Whether it runs on simulated cards, and not on the CPU."""


def checkout(variable):
    if not os.environ.get(variable):
        pytest.skip(f"its scripts are not on PyPI: set {variable} to a checkout")
    return Path(os.environ[variable]).absolute()


def with_trainer(command, resume, weights):
    def losses_in(out):
        history = json.loads((out / "checkpoint-6/trainer_state.json").read_text())["log_history"]
        assert any("eval_runtime" in row for row in history)
        return [row["loss"] for row in history if "loss" in row]

    def recipe(run, folder):
        run(command)
        first = losses_in(folder / "out")
        shutil.rmtree(folder / "out/checkpoint-6")
        (folder / "out" / weights).unlink()
        run(f"{command} {resume} out/checkpoint-3")
        return first + losses_in(folder / "out")[3:], folder / "out" / weights

    return recipe


def of_trl(script, flags, weights="adapter_model.safetensors"):
    return with_trainer(f"trl.scripts.{script} {TRL} {flags}", "--resume_from_checkpoint", weights)


def of_diffusers(script, flags):
    def recipe(run, folder):
        command = f"""{checkout("DIFFUSERS")}/examples/{script} {flags} --output_dir out --seed 0
            --pretrained_model_name_or_path ../model --resolution 16 --train_batch_size 4
            --checkpointing_steps 3 --validation_prompt a --validation_epochs 2 --learning_rate 1e-3
            --num_validation_images 1 --resume_from_checkpoint latest"""
        output = run(f"{command} --max_train_steps 3") + run(f"{command} --max_train_steps 6")
        assert "Resuming from checkpoint checkpoint-3" in output
        by_step = dict(re.findall(r"\| (\d)/\d \[[^\]]*loss=([\d.]+)", output))
        assert list(by_step) == list("123456")
        return list(map(float, by_step.values())), folder / "out/pytorch_lora_weights.safetensors"

    return recipe


def timm(run, folder):
    command = f"""{checkout("TIMM")}/train.py --data-dir ../data --model test_vit --img-size 32
        --num-classes 2 --batch-size 4 --workers 1 --device cpu --output . --experiment out --no-aug
        --no-prefetcher --opt adamw --lr 1e-3 --warmup-epochs 0 --sched step"""
    run(f"{command} --epochs 1")
    run(f"{command} --epochs 2 --resume out/last.pth.tar --experiment resumed")
    rows = [csv.DictReader(path.read_text().splitlines()) for path in folder.glob("*/summary.csv")]
    rows = sorted((row for each in rows for row in each), key=lambda row: row["epoch"])
    saved = torch.load(folder / "resumed/last.pth.tar", weights_only=False)
    return [float(row["train_loss"]) for row in rows], saved["state_dict"]


def nanogpt(run, folder):
    (folder / "data").symlink_to("../data")
    (folder / "configurator.py").symlink_to(checkout("NANOGPT") / "configurator.py")
    command = f"""{checkout("NANOGPT")}/train.py --dataset=text --n_layer=2 --n_head=2 --n_embd=64
        --block_size=32 --batch_size=4 --gradient_accumulation_steps=4 --eval_interval=3
        --eval_iters=1 --warmup_iters=1 --compile=False --dtype=float32"""
    output = run(f"{command} --max_iters=3") + run(f"{command} --max_iters=6 --init_from=resume")
    saved = torch.load(folder / "out/ckpt.pt", "cpu", weights_only=False)
    return list(map(float, re.findall(r"iter \d: loss ([\d.]+)", output))), saved["model"]


_TRL = "trl.trainer.{}_trainer peft.tuners.lora.bnb transformers.models.llama.modeling_llama"
_GRPO = """--reward_funcs tests.projects.scripts.length_reward --num_generations 2
    --max_completion_length 4 --per_device_eval_batch_size 8"""
_LLAMA = f"""llamafactory.launcher --model_name_or_path ../model --dataset_dir ../data --stage sft
    --dataset train --eval_dataset test --template empty --do_train --finetuning_type lora --use_cpu
    --output_dir out {STEPS}"""
_QLORA = of_trl("sft", f"{LORA} --load_in_4bit")
PROJECTS = {
    "TRL SFT": Project(of_trl("sft", "", "model.safetensors"), "sft", "text", _TRL.format("sft")),
    "TRL QLoRA": Project(
        _QLORA, "sft", "text", _TRL.format("sft") + " tests.projects.without_repacking"
    ),
    "TRL DPO": Project(of_trl("dpo", LORA), "dpo", "text", _TRL.format("dpo")),
    "TRL GRPO": Project(of_trl("grpo", f"{LORA} {_GRPO}"), "grpo", "text", _TRL.format("grpo")),
    "TRL on Python 3.12": Project(of_trl("sft", LORA), "sft", "text-3.12", _TRL.format("sft")),
    "LLaMA-Factory": Project(
        with_trainer(_LLAMA, "--resume_from_checkpoint", "adapter_model.safetensors"),
        "llamafactory",
        "llamafactory",
        "llamafactory.train.tuner",
    ),
    "sentence-transformers": Project(
        with_trainer("tests.projects.scripts sentences", "", "model.safetensors"),
        "sentences",
        "text",
        "sentence_transformers",
        has_cards=True,
    ),
    "Seq2Seq": Project(
        with_trainer("tests.projects.scripts whisper", "", "model.safetensors"),
        "whisper",
        "text",
        "datasets transformers.trainer_seq2seq transformers.models.whisper.modeling_whisper",
        has_cards=True,
    ),
    "diffusers LoRA": Project(
        of_diffusers("text_to_image/train_text_to_image_lora.py", "--train_data_dir ../data"),
        "stable_diffusion",
        "vision",
        "datasets peft diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion",
    ),
    "diffusers DreamBooth": Project(
        of_diffusers(
            "dreambooth/train_dreambooth_lora.py",
            "--instance_data_dir ../instances --instance_prompt a",
        ),
        "stable_diffusion",
        "vision",
        "peft diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion",
    ),
    "timm": Project(timm, "timm", "vision", "timm tests.projects.ddp_on_cpu"),
    "nanoGPT": Project(nanogpt, "nanogpt", "text", "torch", has_cards=True),
}
