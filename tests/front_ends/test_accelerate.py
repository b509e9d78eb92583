"""What is special to Accelerate."""

import math
import os
import pickle
import warnings
from dataclasses import replace
from functools import partial
from unittest import mock

import accelerate
import pytest
import torch
from accelerate.tracking import GeneralTracker
from accelerate.utils import DistributedDataParallelKwargs, GradScalerKwargs
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from lightning_rtx.testing import spawn
from tests.compare import assert_same_on_all_ranks, noise
from tests.front_ends.tagging import ELASTIC, tagging
from tests.harness import EXACT, accelerator_for, assert_close, fresh_accelerate, loops


class Memory(GeneralTracker):
    name, requires_logging_directory, tracker = "memory", False, None

    def __init__(self):
        self.rows = []

    def log(self, values, step=None):
        self.rows.append((step, values))


class Schedulefree(torch.optim.SGD):
    def extra(self):
        return "reached"


@pytest.mark.ranks(2)
def test_flags_handlers_and_trackers_act_with_several_models():
    handlers = [
        GradScalerKwargs(init_scale=64, growth_interval=1),
        DistributedDataParallelKwargs(find_unused_parameters=True, bucket_cap_mb=3),
    ]
    memory = Memory()
    arguments = {"mixed_precision": "fp16", "kwargs_handlers": handlers, "log_with": memory}
    with accelerator_for({}, **arguments) as accelerator:
        accelerator.init_trackers("run")
        parts = [nn.Linear(64, 64) for _ in range(2)]
        first, second, *optimizers = accelerator.prepare(
            *parts, *(Schedulefree(part.parameters(), 0.1) for part in parts)
        )
        assert (first.find_unused_parameters, first.bucket_bytes_cap) == (True, 3 << 20)
        assert (
            pickle.loads(pickle.dumps(optimizers[0])).extra() == optimizers[0].extra() == "reached"
        )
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


@pytest.mark.ranks(2)
def test_gradient_merge_acts_as_the_flag_does_also_on_a_short_window():
    config = {**EXACT, "gradient_merge": {"enable": True, "k_steps": 3}}
    job = tagging(16, batch_size=2)
    stock = loops.accelerate(replace(job, accumulation=3), None)
    assert_close(loops.accelerate(job, config).net, stock.net)


@pytest.mark.ranks(2)
def test_a_forward_past_ddp_is_warned_of_unless_the_ring_is_called():
    for calls_ring in (False, True):
        inner = nn.Linear(8, 8)
        with accelerator_for(EXACT) as accelerator:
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


@pytest.mark.ranks(2)
def test_gather_for_metrics_gives_each_sample_once_on_either_loader():
    with accelerator_for(ELASTIC) as accelerator:
        held_out, train = accelerator.prepare(
            DataLoader(range(7), 3), DataLoader(range(37), 4, True)
        )
        assert (accelerator.plan.micro_batch_size, accelerator.gradient_accumulation_steps) == (
            3,
            2,
        )
        for loader, length in [(train, 37), (held_out, 7)]:
            found = torch.cat([accelerator.gather_for_metrics(batch) for batch in loader])
            assert sorted(found.tolist()) == list(range(length))
        with pytest.raises(rtx.ElasticityConfigError, match="batch of the training loader"):
            accelerator.backward(torch.ones(1, requires_grad=True))


@pytest.mark.ranks(2)
def test_with_elasticity_a_full_steps_gradient_is_true_right_after_backward():
    inner = nn.Linear(1, 1, bias=False)
    with accelerator_for(ELASTIC) as accelerator:
        sgd, data = torch.optim.SGD(inner.parameters(), 0.1), DataLoader(torch.ones(13, 1), 6)
        model, optimizer, loader = accelerator.prepare(inner, sgd, data)
        for _ in range(2):
            for batch in loader:
                accelerator.backward(model(batch).mean())
                assert len(batch) < 6 or inner.weight.grad.item() == pytest.approx(1)
                optimizer.step()
                optimizer.zero_grad()
        Join([model])
        loss = model(next(_held := iter(loader))).mean()
        with pytest.raises(rtx.ConfigError, match="join cannot be used with elasticity"):
            accelerator.backward(loss)


@pytest.mark.ranks(2)
def test_what_cannot_work_is_refused_by_name():
    for variable, name in [
        ("DEEPSPEED", "DeepSpeed"),
        ("FSDP", "FSDP"),
        ("MEGATRON_LM", "Megatron"),
    ]:
        environment = mock.patch.dict(os.environ, {f"ACCELERATE_USE_{variable}": "true"})
        with environment, pytest.raises(rtx.ConfigError, match=name), fresh_accelerate():
            rtx.accelerate.RTXAccelerator({})
    hooked = DistributedDataParallelKwargs(comm_hook=accelerate.DDPCommunicationHookType.FP16)
    for message, config, kwargs in [
        ("comm_hook", {}, {"kwargs_handlers": [hooked]}),
        ("amp.dtype", {"amp": {"enable": True}}, {"mixed_precision": "bf16"}),
    ]:
        with pytest.raises(rtx.ConfigError, match=message), fresh_accelerate():
            rtx.accelerate.RTXAccelerator(config, **kwargs)


def run_accelerates_own_scripts(rank):
    from accelerate.test_utils.scripts import test_script, test_sync

    ours = partial(rtx.accelerate.RTXAccelerator, EXACT)
    with (
        mock.patch.object(test_sync, "Accelerator", ours),
        mock.patch.object(test_script, "Accelerator", ours),
    ):
        for use_seedable_sampler in (False, True):
            with accelerator_for(None):  # they read the state that an earlier one has left
                test_script.training_check(use_seedable_sampler)
        with fresh_accelerate():
            test_sync.main()


def test_accelerates_own_scripts_pass_with_our_class():
    spawn(run_accelerates_own_scripts, 2)  # on ranks of its own, since it ends the process group
