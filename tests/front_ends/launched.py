"""The checks of Accelerate and transformers, as a program for `accelerate launch`.

`launched.py FOLDER NAME...` runs the named checks, and leaves each one's failure, if any, in
`FOLDER/NAME.RANK`.
"""

import faulthandler
import math
import os
import pickle
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
from accelerate.tracking import GeneralTracker
from accelerate.utils import DistributedDataParallelKwargs, GradScalerKwargs
from torch import nn
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from tests.compare import assert_same_on_all_ranks, error, noise
from tests.front_ends import loops, scenarios
from tests.front_ends.loops import new_accelerator
from tests.trainer.kit import EXACT, assert_close

ON_TWO, ON_ONE = {}, {}
"""The checks for two ranks, and those for one plain process after them. Each takes a folder."""


def check(function):
    ON_TWO[function.__name__] = function


for loop in (loops.accelerate, loops.transformers):
    for scenario in [*scenarios.COMMON, scenarios.a_world_size_is_refused]:
        ON_TWO[f"{loop.__name__}-{scenario.__name__}"] = lambda _, s=scenario, x=loop: s(x, "cpu")
    saving = partial(scenarios.residuals_are_in_the_checkpoint, loop)
    ON_TWO[f"{loop.__name__}-saves-the-residuals"] = saving
    for counts_tokens, steps in [(True, 6), (False, 4), (False, 7)]:
        name = f"{loop.__name__}-resumes-after-{steps}"
        ON_TWO[name] = partial(scenarios.stop, loop, counts_tokens=counts_tokens, steps=steps)
        ON_ONE[name] = partial(scenarios.resume, loop, counts_tokens=counts_tokens)

for how, skip in {
    "method": lambda accelerator, loader: accelerator.skip_first_batches(loader, 4),
    "function": lambda _, loader: accelerate.skip_first_batches(loader, 4),
}.items():
    name = f"skip-first-batches-{how}-skips-once"
    ON_TWO[name] = partial(scenarios.stop, loops.accelerate, counts_tokens=False, steps=2)
    ON_ONE[name] = partial(
        scenarios.resume, partial(loops.accelerate, resume=skip), counts_tokens=False
    )


@check
def resume_on_the_same_ranks_and_to_and_from_stock(folder):
    scenarios.stop(loops.accelerate, folder, True, 5)
    scenarios.resume(loops.accelerate, folder, True)
    for saver, reader in [(EXACT, None), (None, EXACT)]:
        (folder / "lightning_rtx.pt").unlink(missing_ok=True)
        new_accelerator(None).wait_for_everyone()
        loops.accelerate(loops.Job(saver, folder=folder, stop_after=4))
        new_accelerator(None).wait_for_everyone()
        job = loops.Job(reader, folder=folder, epochs=1)
        assert_close(loops.accelerate(job), loops.one_process(loops.Job(None), 8))


class Memory(GeneralTracker):
    name, requires_logging_directory, tracker = "memory", False, None

    def __init__(self):
        self.rows = []

    def log(self, values, step=None):
        self.rows.append((step, values))


class Schedulefree(torch.optim.SGD):
    def extra(self):
        return "reached"


@check
def flags_handlers_trackers_and_several_models(_):
    handlers = [
        GradScalerKwargs(init_scale=64, growth_interval=1),
        DistributedDataParallelKwargs(find_unused_parameters=True, bucket_cap_mb=3),
    ]
    accelerator = new_accelerator(
        {}, mixed_precision="fp16", kwargs_handlers=handlers, log_with=(memory := Memory())
    )
    accelerator.init_trackers("run")
    parts = [nn.Linear(64, 64) for _ in range(2)]
    first, second, *optimizers = accelerator.prepare(
        *parts, *(Schedulefree(part.parameters(), 0.1) for part in parts)
    )
    assert (first.find_unused_parameters, first.bucket_bytes_cap) == (True, 3 << 20)
    assert pickle.loads(pickle.dumps(optimizers[0])).extra() == optimizers[0].extra() == "reached"
    dtypes, skips = set(), []
    parts[0].weight.register_hook(lambda g: g * (math.inf if len(skips) == 1 else 1))
    for _ in range(3):
        inputs = noise(accelerator.process_index, 4, 64).to(accelerator.device)
        with accelerator.autocast():
            dtypes.add((inputs @ inputs.T).dtype)
        accelerator.backward(second(first(inputs)).square().mean())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        skips.append([optimizer.step_was_skipped for optimizer in optimizers])
        assert accelerator.optimizer_step_was_skipped == any(skips[-1])
    assert (dtypes, skips) == ({torch.float16}, [[False, False], [True, False], [False, False]])
    if accelerator.is_main_process:
        scales = [(step, row["rtx/loss_scale"]) for step, row in memory.rows]
        assert scales == [(1, 128), (2, 64), (3, 128)]
        assert memory.rows[-1][1]["rtx/compression_ratio"] > 3
    assert_same_on_all_ranks([*first.parameters(), *second.parameters()])


@check
def a_short_window_gives_the_mean_and_gradient_merge_acts(_):
    config = {**EXACT, "gradient_merge": {"enable": True, "k_steps": 3}}
    job = loops.Job(config, length=16, batch=2)
    assert_close(loops.accelerate(job), loops.one_process(job, 12))


@check
def a_forward_past_ddp_is_warned_of_unless_the_ring_is_called(_):
    for calls_ring in (False, True):
        accelerator, inner = new_accelerator(EXACT), nn.Linear(8, 8)
        _, optimizer = accelerator.prepare(inner, torch.optim.SGD(inner.parameters(), 0.1))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                inputs = noise(accelerator.process_index, 4, 8).to(accelerator.device)
                accelerator.backward(inner(inputs).sum())
                if calls_ring:
                    accelerator.ring.all_reduce([p.grad for p in inner.parameters()])
                optimizer.step()
        assert sum("ring.all_reduce" in str(w.message) for w in caught) == (not calls_ring)
    assert_same_on_all_ranks(inner.parameters())


@check
def gather_for_metrics_gives_each_sample_once_on_either_loader(_):
    accelerator = new_accelerator(scenarios.ELASTIC)
    held_out, train = accelerator.prepare(DataLoader(range(7), 3), DataLoader(range(37), 4, True))
    assert (accelerator.plan.micro_batch_size, accelerator.gradient_accumulation_steps) == (3, 2)
    for loader, length in [(train, 37), (held_out, 7)]:
        found = torch.cat([accelerator.gather_for_metrics(batch) for batch in loader])
        assert sorted(found.tolist()) == list(range(length))
    with pytest.raises(rtx.ElasticityConfigError, match="batch of the training loader"):
        accelerator.backward(torch.ones(1, requires_grad=True))


@check
def with_elasticity_a_full_steps_gradient_is_true_right_after_backward(_):
    accelerator, inner = new_accelerator(scenarios.ELASTIC), nn.Linear(1, 1, bias=False)
    sgd, data = torch.optim.SGD(inner.parameters(), 0.1), DataLoader(torch.ones(13, 1), 6)
    model, optimizer, loader = accelerator.prepare(inner, sgd, data)
    for _ in range(2):
        for batch in loader:
            accelerator.backward(model(batch).mean())
            assert len(batch) < 6 or inner.weight.grad.item() == pytest.approx(1)
            optimizer.step()
            optimizer.zero_grad()
    with pytest.raises(rtx.ConfigError, match="join_uneven_inputs"):
        accelerator.join_uneven_inputs([model])


@check
def what_cannot_work_is_refused_by_name(_):
    for variable, name in [
        ("DEEPSPEED", "DeepSpeed"),
        ("FSDP", "FSDP"),
        ("MEGATRON_LM", "Megatron"),
    ]:
        environment = mock.patch.dict(os.environ, {f"ACCELERATE_USE_{variable}": "true"})
        with environment, pytest.raises(rtx.ConfigError, match=name):
            new_accelerator({})
    hooked = DistributedDataParallelKwargs(comm_hook=accelerate.DDPCommunicationHookType.FP16)
    for message, config, kwargs in [
        ("comm_hook", {}, {"kwargs_handlers": [hooked]}),
        ("amp.dtype", {"amp": {"enable": True}}, {"mixed_precision": "bf16"}),
        ("gradient_accumulation_steps=2", scenarios.ELASTIC, {"gradient_accumulation_steps": 2}),
    ]:
        with pytest.raises(rtx.ConfigError, match=message):
            new_accelerator(config, **kwargs)


def text(length, count=16):
    rows = torch.randint(1, 60, (count, length), generator=torch.Generator().manual_seed(0))
    labels = rows.masked_fill(
        torch.arange(length) > 1 + torch.arange(count)[:, None] % length, -100
    )
    return [{"input_ids": row, "labels": label} for row, label in zip(rows, labels, strict=True)]


def follows_stock(folder, base, make_model, kind="TrainingArguments", **kwargs):
    class Ours(rtx.transformers.RTXTrainer, base):
        pass

    def train(trainer_class, **ours):
        new_accelerator(None)
        torch.manual_seed(0)
        args = loops.training_arguments(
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
        return trainer

    ours, stock = train(Ours, rtx=EXACT), train(base)
    assert_close(ours.model, stock.model)
    assert_same_on_all_ranks(ours.model.parameters())
    rows = [row for row in ours.state.log_history if "loss" in row]
    assert all(row["rtx/bytes_sent"] > 0 for row in rows)
    losses = [[row["loss"] for row in t.state.log_history if "loss" in row] for t in (ours, stock)]
    assert error(*map(torch.tensor, losses)) < 1e-4


@check
def the_mixin_works_over_seq2seq_trainer(folder):
    import transformers

    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=64, dropout_rate=0, decoder_start_token_id=0, **sizes)
    make = partial(transformers.T5ForConditionalGeneration, config)
    follows_stock(folder, transformers.Seq2SeqTrainer, make, "Seq2SeqTrainingArguments")


@check
def lora_with_gradient_checkpointing(folder):
    import peft
    import transformers

    def make():
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        config = transformers.LlamaConfig(vocab_size=64, num_attention_heads=2, **sizes)
        lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)

    follows_stock(folder, transformers.Trainer, make, gradient_checkpointing=True)


@check
def accelerates_own_scripts_pass_with_our_class(_):
    from accelerate.test_utils.scripts import test_script, test_sync

    ours = partial(rtx.accelerate.RTXAccelerator, EXACT)
    new_accelerator(None)
    # Their 80 samples end in a short window, for which they expect a part of the mean gradient.
    whole_windows = test_sync.RegressionDataset(length=128)
    with (
        mock.patch.object(test_sync, "RegressionDataset", return_value=whole_windows),
        mock.patch.object(test_sync, "Accelerator", ours),
        mock.patch.object(test_script, "Accelerator", ours),
    ):
        for use_seedable_sampler in (False, True):
            test_script.training_check(use_seedable_sampler)
            new_accelerator(None)
        test_sync.main()  # which ends the process group


def main(folder, *names):
    checks = ON_TWO if "RANK" in os.environ else ON_ONE
    faulthandler.dump_traceback_later(180, exit=True)  # one rank's failure may hang the other
    for name in names or checks:
        failure = ""
        try:
            checks[name](Path(folder, name))
        except (Exception, pytest.fail.Exception):
            print(failure := traceback.format_exc(), flush=True)
        Path(folder, f"{name}.{os.getenv('RANK', 'alone')}").write_text(failure)


if __name__ == "__main__":
    main(*sys.argv[1:])
