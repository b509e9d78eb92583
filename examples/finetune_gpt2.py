"""Fine-tune distilgpt2 on Python's reference text. It downloads the model, 350 MB.

pip install 'transformers>=4.57'
torchrun --standalone --nproc-per-node=2 examples/finetune_gpt2.py output/
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from lightning_rtx.transformers import RTXTrainer

TOKENS = 64


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", help="for checkpoints")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = torch.tensor(tokenizer("".join(topics.values()), verbose=False).input_ids)
    rows = [{"input_ids": row, "labels": row} for row in text.unfold(0, TOKENS, TOKENS)]
    arguments = TrainingArguments(
        options.folder,
        use_cpu=not torch.cuda.is_available(),
        fp16=torch.cuda.is_available(),
        per_device_train_batch_size=4,
        max_steps=options.steps,
        learning_rate=1e-4,
        logging_steps=5,
        save_steps=10,
        save_total_limit=2,
        ddp_find_unused_parameters=False,
    )
    trainer = RTXTrainer(
        AutoModelForCausalLM.from_pretrained(options.model),
        arguments,
        train_dataset=rows[16:],
        eval_dataset=rows[:16],
        rtx={"elasticity": {"enabled": True, "global_batch_size": 8}},
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=get_last_checkpoint(options.folder))
    after = trainer.evaluate()["eval_loss"]
    trainer.accelerator.print(f"Held-out loss: {before:.3f} before, {after:.3f} after")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
