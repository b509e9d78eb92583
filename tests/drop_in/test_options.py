"""What real trainers do, with the options on: each acts rightly, or is refused by name in time."""

import contextlib
import copy
import io
import itertools
import math
import pickle
from functools import partial
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import DistributedDataParallelKwargs
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from lightning_rtx._params.shard import Shard
from tests.compare import gathered, noise
from tests.harness import (
    Job,
    accelerator_for,
    assert_close,
    core,
    exact,
    fresh_accelerate,
    loops,
    make_trainer,
    one_process,
    sharded,
    shared_folder,
)
from tests.harness.frameworks import training_arguments

pytestmark = pytest.mark.ranks(2)
O2 = {"amp": {"enable": True, "dtype": "bf16", "level": "o2"}}
LOCAL_STEPS = {"local_steps": {"enable": True, "every": 2}}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 2))


def elastic(size, **fields):
    return exact(elasticity={"enabled": True, "global_batch_size": size, **fields})


def take_a_step(accelerator, net, call=nn.Module.__call__):
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1))
    accelerator.backward(call(model, torch.ones(1, 8, device=accelerator.device)).sum())
    optimizer.step()
    return model


@contextlib.contextmanager
def our_lines():
    """Give a list, which afterwards holds what all ranks have printed in our name."""
    lines = []
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        yield lines
    everyones = "".join(gathered(printed.getvalue())).splitlines()
    lines += [line for line in everyones if line.startswith("lightning-rtx:")]


@pytest.mark.parametrize("config", [sharded(2), sharded(3), {"tuning": {"enable": True}}])
def test_the_prepared_model_has_the_public_attributes_of_ddp(config, device):
    def attributes(config):
        handler = DistributedDataParallelKwargs(find_unused_parameters=True, bucket_cap_mb=3)
        with accelerator_for(config, device, kwargs_handlers=[handler]) as accelerator:
            model = accelerator.prepare(network())
        return {name: getattr(model, name) for name in dir(model) if not name.startswith("_")}

    ours, stock = attributes(config), attributes(None)
    assert stock.keys() - ours.keys() == set()
    plain = bool, int, str, list, set, torch.device, dist.ProcessGroup, type(None)
    expected = {name: value for name, value in stock.items() if isinstance(value, plain)}
    assert {name: ours[name] for name in expected} == expected


@pytest.mark.parametrize("config", [sharded(1), sharded(3), LOCAL_STEPS, O2], ids=str)
@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_can_be_scripted(config, how):
    with accelerator_for(config) as accelerator:
        model = take_a_step(accelerator, net := network())
        accelerator.wait_for_everyone()
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        twin = copy.deepcopy(net) if how == "deepcopy" else pickle.loads(pickle.dumps(net))
        inputs = torch.ones(1, 8, dtype=twin[0].weight.dtype)
        with torch.no_grad():
            torch.testing.assert_close(torch.jit.script(twin)(inputs), net(inputs))


@pytest.mark.parametrize("more", [{}, {"sharding": {"enable": True, "stage": 3}}], ids=str)
def test_a_part_of_a_half_model_can_be_evaluated_past_the_front_end(more, device):
    with accelerator_for(O2 | more, device) as accelerator, torch.no_grad():
        accelerator.prepare(net := network())
        inputs = noise(0, 3, 8).to(accelerator.device)
        expected = network().to(accelerator.device)[0](inputs)
        torch.testing.assert_close(net[0](inputs).float(), expected, atol=0.05, rtol=0)
        assert not torch.is_autocast_enabled(device)
        accelerator.wait_for_everyone()


@pytest.mark.slow
def test_a_checkpoint_around_a_compiled_module_trains_in_stage_3():
    def make(compiles):
        net = network()
        if compiles:
            net.compile(backend="aot_eager")
        return net

    def loss(net, inputs, *_):
        return checkpoint(net, inputs, use_reentrant=False).square().mean()

    job = partial(Job, loss=loss, micro_batch=lambda index, rank: noise(2 * index + rank, 3, 8))
    found = core(job(partial(make, True)), sharded(3)).weights
    assert_close(found, one_process(job(partial(make, False))), 1e-4)


class Counting(nn.Module):
    """It has small and large frozen weights, and one that its forward edits."""

    def __init__(self):
        super().__init__()
        self.count = nn.Parameter(torch.zeros(4), requires_grad=False)
        self.frozen = nn.Sequential(nn.Linear(8, 300), nn.Linear(300, 300)).requires_grad_(False)
        self.head = nn.Linear(300, 1)

    def forward(self, inputs):
        self.count.data.add_(1)
        return self.head(self.frozen(inputs)).mean()


def test_the_rollback_restores_a_frozen_weight_in_stage_3_and_gathers_none(device):
    with accelerator_for(sharded(3), device) as accelerator:
        net = Counting()
        model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.head.parameters(), 0.1))
        with mock.patch.object(Shard, "whole", side_effect=AssertionError):
            for value in (1, torch.nan, 1):
                accelerator.backward(model(torch.full((2, 8), value, device=device).float()))
                optimizer.step()
                optimizer.zero_grad()
        assert accelerator.get_state_dict(model)["count"].tolist() == [2] * 4


def count_steps(flag, wanted, **fields):
    """Count the epochs as the scripts of diffusers and sd-scripts do."""
    with accelerator_for(elastic(16, **fields), gradient_accumulation_steps=flag) as accelerator:
        net, data = network(), DataLoader(noise(0, 56, 8), 4)
        model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters()), data)
        done = 0
        for _ in range(math.ceil(wanted / math.ceil(len(loader) / flag))):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).mean())
                    optimizer.step()
                done += accelerator.sync_gradients
    return done


@pytest.mark.parametrize("flag", [1, 3])
def test_a_scripts_own_accumulation_is_refused_with_the_value_that_fits(flag):
    with pytest.raises(rtx.ConfigError, match=f"steps={flag} does not fit.* Give .*steps=2"):
        count_steps(flag, 12)
    assert count_steps(2, 12) == 12


@pytest.mark.parametrize("saved_at", [3, 4])
@pytest.mark.parametrize("skips", [False, True])
def test_such_a_script_takes_the_rest_of_its_steps_after_a_resume(saved_at, skips):
    def run(done, last):
        with accelerator_for(elastic(16), gradient_accumulation_steps=2) as accelerator:
            net, data = network(), DataLoader(noise(0, 64, 8), 4)
            optimizer = torch.optim.SGD(net.parameters(), 0.1)
            model, optimizer, loader = accelerator.prepare(net, optimizer, data)
            if done:
                accelerator.load_state(folder)
            first = accelerator.skip_first_batches(loader, done % 4 * 2) if skips else loader
            for batch in itertools.chain(first, *[loader] * (2 - done // 4)):
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
                done += accelerator.sync_gradients
                if done == last:
                    accelerator.save_state(folder)
                    accelerator.wait_for_everyone()
                    return net

    folder = shared_folder()
    run(0, saved_at)
    assert_close(run(saved_at, 12), run(0, 12), 0)


class Gathering(L.LightningModule):
    def __init__(self, what, fails=False):
        super().__init__()
        self.net, self.what, self.fails = network(), what, fails

    def training_step(self, batch):
        if self.fails:
            raise torch.OutOfMemoryError
        outputs = self.net(batch)
        mine = outputs.detach() if self.what == "rows" else outputs.detach().mean().view(1)
        dist.all_gather([torch.empty_like(mine) for _ in range(2)], mine)
        return outputs.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(module, config, device):
    trainer = make_trainer(device, strategy=rtx.RTXStrategy(config), max_steps=3)
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: setattr(module, "steps", trainer.global_step))
        trainer.fit(module, DataLoader(noise(0, 48, 8), 8))


@pytest.mark.parametrize("shares", [[3, 1], "auto"], ids=str)
def test_shares_refuse_a_gather_of_rows_at_the_first_step_and_take_one_of_means(shares, device):
    with pytest.raises(rtx.ConfigError, match=r"elasticity\.shares cannot .* a row for each"):
        fit(module := Gathering("rows"), elastic(8, shares=shares), device)
    assert module.steps == 0
    fit(module := Gathering("means"), elastic(8, shares=shares), device)
    assert module.steps == 3


@pytest.mark.parametrize("victim", [None, 0, 1])
def test_recover_oom_refuses_a_gather_on_all_ranks_even_if_one_never_comes(victim, rank, device):
    with pytest.raises(rtx.ConfigError, match=r"recover_oom cannot be used with .* gathers"):
        fit(Gathering("means", fails=rank == victim), elastic(8, recover_oom=True), device)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("size", [2, 6])
def test_the_trainer_of_transformers_takes_shares_with_sharding(stage, size, device):
    def loss(net, batch, *_):
        return (net(batch["inputs"]) - batch["labels"]).square().mean()

    dataset = [{"inputs": row, "labels": row[:2]} for row in noise(0, 24, 8)]
    job = Job(network, loss, dataset=dataset, batch_size=size)
    found = loops.transformers(job, sharded(stage) | elastic(8, shares=[3, 1]), device)
    assert_close(found.weights, loops.transformers(job, elastic(8), device).weights, 1e-4)


def test_a_trainer_may_write_its_own_state_dict_and_run_the_model_in_its_save(device):
    from safetensors.torch import load_file, save_file

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, inputs):
            return {"loss": self.net(inputs).square().mean()}

    class WithCard(rtx.transformers.RTXTrainer):
        def _save(self, output_dir=None, state_dict=None):
            save_file(self.model.state_dict(), f"{output_dir}/model.safetensors")
            with torch.no_grad():
                losses.append(self.model(rows.to(self.args.device))["loss"].item())

    folder, rows, losses = shared_folder(), noise(0, 24, 8), []
    with fresh_accelerate(device):
        arguments = training_arguments(
            folder, use_cpu=device == "cpu", max_steps=3, save_strategy="steps", save_steps=2
        )
        trainer = WithCard(Net(), arguments, None, [{"inputs": r} for r in rows], rtx=sharded(3))
        trainer.train()
        trainer.accelerator.wait_for_everyone()
        trainer.accelerator.ring.close()
    for step, found in zip((2, 3), gathered(losses)[0], strict=True):
        (plain := Net()).load_state_dict(load_file(folder / f"checkpoint-{step}/model.safetensors"))
        assert found == pytest.approx(plain(rows)["loss"].item())


def test_the_start_line_names_every_option_that_acts():
    config = O2 | {
        "ring": {"error_feedback": True},
        "sharding": {"enable": True, "stage": 2, "param_compression": "int8"},
        "offload": {"enable": True},
        "recompute": {"enable": True, "checkpoints": ["2"]},
        "gradient_merge": {"enable": True, "k_steps": 3},
    }
    with our_lines() as lines:
        for each in (config, {}):
            with accelerator_for(each) as accelerator:
                take_a_step(accelerator, network())
    named = [
        "o2",
        "error feedback",
        "stage 2",
        "int8 weights",
        "offload",
        "recompute",
        "merge of 3",
    ]
    assert [[name for name in named if name in line] for line in lines] == [named, []]


@pytest.mark.filterwarnings("ignore:DDP has not averaged")
@pytest.mark.parametrize("reason", ["does not call the prepared model", "under no_sync", None])
def test_a_run_in_which_no_gradient_goes_through_the_ring_says_why(reason):
    def call(model, inputs):
        if reason == "under no_sync":
            stack.enter_context(accelerator.no_sync(model))
        return (net if reason and "call" in reason else model)(inputs)

    with our_lines() as lines, accelerator_for({}) as accelerator, contextlib.ExitStack() as stack:
        take_a_step(accelerator, net := network(), call)
    assert len(lines) == 1 + bool(reason)
    assert reason is None or (
        "no gradient has gone through the ring" in lines[1] and reason in lines[1]
    )


def test_a_scaler_takes_the_attached_models_in_their_order():
    with rtx.Ring() as ring:
        models = [nn.parallel.DistributedDataParallel(nn.Linear(2, n)) for n in range(1, 9)]
        for model in models:
            ring.attach(model)
        scaler = rtx.LossScaler(ring=ring)
        assert list(scaler._session.modules()) == [model.module for model in models]
