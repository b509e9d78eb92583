"""What is special to transformers. It is slow to import, so only the ranks do."""

import math
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import lightning_rtx as rtx
from tests.compare import assert_same_on_all_ranks, error
from tests.harness import EXACT, assert_close, fresh_accelerate, sharded, shared_folder
from tests.harness.frameworks import training_arguments


def text(length, count=16):
    rows = torch.randint(1, 60, (count, length), generator=torch.Generator().manual_seed(0))
    labels = rows.masked_fill(
        torch.arange(length) > 1 + torch.arange(count)[:, None] % length, -100
    )
    return [{"input_ids": row, "labels": label} for row, label in zip(rows, labels, strict=True)]


def follows_stock(folder, base, make_model, kind="TrainingArguments", **kwargs):
    class Ours(rtx.transformers.RTXTrainer, base):
        pass

    @fresh_accelerate()
    def train(trainer_class, **ours):
        torch.manual_seed(0)
        args = training_arguments(
            folder,
            kind,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=0.5,
            logging_steps=1,
            **kwargs,
        )
        trainer = trainer_class(
            make_model(), args, train_dataset=text(8), eval_dataset=text(8), **ours
        )
        # After an evaluation, the stock Trainer would train without DDP.
        before = trainer.evaluate()["eval_loss"] if ours else math.inf
        trainer.train()
        assert trainer.evaluate()["eval_loss"] < before
        if ours:
            trainer.accelerator.ring.close()
        return trainer

    ours, stock = train(Ours, rtx=EXACT), train(base)
    assert_close(ours.model, stock.model)
    assert_same_on_all_ranks(ours.model.parameters())
    rows = [row for row in ours.state.log_history if "loss" in row]
    assert [row["rtx/bytes_sent"] > 0 for row in rows] == [True] * 6
    losses = [[row["loss"] for row in t.state.log_history if "loss" in row] for t in (ours, stock)]
    assert error(*map(torch.tensor, losses)) < 1e-4


@pytest.mark.ranks(2)
def test_the_mixin_works_over_seq2seq_trainer(tmp_path):
    import transformers

    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=64, dropout_rate=0, decoder_start_token_id=0, **sizes)
    make = partial(transformers.T5ForConditionalGeneration, config)
    follows_stock(tmp_path, transformers.Seq2SeqTrainer, make, "Seq2SeqTrainingArguments")


@pytest.mark.ranks(2)
def test_lora_with_gradient_checkpointing_follows_stock(tmp_path):
    import peft
    import transformers

    def make():
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        config = transformers.LlamaConfig(vocab_size=64, num_attention_heads=2, **sizes)
        lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)

    how = {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
    follows_stock(tmp_path, transformers.Trainer, make, gradient_checkpointing=True, **how)


@pytest.mark.ranks(2)
def test_o2_saves_the_masters_and_they_load_unrounded(tmp_path):
    import transformers

    settings = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2)
    rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(8))] * 4
    config = {"amp": {"enable": True, "init_loss_scaling": 1024, "level": "o2"}}
    with fresh_accelerate():
        model, arguments = (
            transformers.GPT2LMHeadModel(settings),
            training_arguments(tmp_path, max_steps=1),
        )
        trainer = rtx.transformers.RTXTrainer(model, arguments, train_dataset=rows, rtx=config)
        trainer.train()
        trainer.save_model()
        trainer.accelerator.wait_for_everyone()
        trainer.accelerator.ring.close()
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path).lm_head.weight
    assert loaded.half().equal(model.lm_head.weight)
    assert not loaded.equal(model.lm_head.weight.float())


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("stage", "has_lora", "offloads"),
    [(1, False, False), (2, True, False), (2, False, True), (3, True, True), (3, False, False)],
)
def test_sharding_and_offload_train_evaluate_resume_and_save_as_without(stage, has_lora, offloads):
    import peft
    import transformers

    @fresh_accelerate()
    def train(config, name, resume=None):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=64, num_attention_heads=2, **sizes)
        )
        if has_lora:
            lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
            model = peft.get_peft_model(model, lora)
        arguments = training_arguments(
            folder / name,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=has_lora,
            gradient_checkpointing_kwargs={"use_reentrant": False},
            learning_rate=0.01,
            adam_epsilon=1e-4,
            num_train_epochs=2,
            save_strategy="steps",
            save_steps=1,
        )
        data = {"train_dataset": text(8), "eval_dataset": text(8)}
        trainer = rtx.transformers.RTXTrainer(model, arguments, **data, rtx=config)
        trainer.train(resume and str(resume))
        loss = torch.tensor(trainer.evaluate()["eval_loss"])
        trainer.save_model()
        trainer.accelerator.wait_for_everyone()
        trainer.accelerator.ring.close()
        (path,) = (folder / name).glob("*.safetensors")
        return load_file(path) | {"loss": loss}

    folder, config = shared_folder(), sharded(stage) | {"offload": {"enable": offloads}}
    expected = train(EXACT, "plain")
    assert_close(train(config, "whole"), expected, 1e-4)
    assert_close(train(config, "resumed", folder / "whole/checkpoint-2"), expected, 1e-4)
