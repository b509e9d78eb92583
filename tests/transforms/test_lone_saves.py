"""With sharding, the main process saves or evaluates by itself, whatever the others go on to."""

import gc
import os
import time
import weakref
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import lightning_rtx as rtx
from tests.durability.launcher import launch
from tests.harness import accelerator_for, exact, shared_folder
from tests.harness.models import Net, plain_loss, random_tokens

O2 = {"enable": True, "dtype": "bf16", "level": "o2"}
stages = pytest.mark.parametrize("stage", [1, 2, 3])


def config_for(stage, *, amp=None, offload=False, **sharding):
    sections = {"sharding": {"enable": True, "stage": stage, **sharding}}
    return exact(**sections, amp=amp or {}, offload={"enable": offload})


def untied():
    torch.manual_seed(0)
    net = Net()
    net.head.weight = nn.Parameter(net.head.weight.detach().clone())
    return net


@dataclass
class Script:
    accelerator: object

    def __post_init__(self):
        self.net, self.steps = untied(), 0
        optimizer = torch.optim.AdamW(self.net.parameters(), 0.01)
        self.model, self.optimizer = self.accelerator.prepare(self.net, optimizer)

    def tokens(self):
        return random_tokens(self.steps, self.accelerator.process_index).to(self.accelerator.device)

    def train(self, steps):
        for _ in range(steps):
            self.accelerator.backward(plain_loss(self.model, self.tokens(), 0, 0))
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.steps += 1


def content_of(folder):
    ours = torch.load(folder / "lightning_rtx.pt", "cpu")
    optimizer = torch.load(folder / "optimizer.bin", "cpu")["state"]
    return load_file(folder / "model.safetensors"), optimizer, ours.get("replicated_weights", {})


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0, check_device=False)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("config", "then"),
    [
        (config_for(1), "train"),
        (config_for(2), "barrier"),
        (config_for(3), "train"),
        (config_for(3), "a joint call"),
        (config_for(1, amp=O2, param_compression="int8", enable_overlap=True), "train"),
        (config_for(2, amp=O2, offload=True), "a joint call"),
        (config_for(3, amp=O2, enable_overlap=True), "barrier"),
    ],
)
def test_a_lone_save_has_the_bits_of_a_joint_one_and_the_run_goes_on(config, then, device):
    def run(is_alone):
        folder = shared_folder()
        with accelerator_for(config, device) as accelerator:
            (script := Script(accelerator)).train(3)
            if accelerator.is_main_process or not is_alone:
                accelerator.save_state(folder)
            if then == "a joint call":
                script.optimizer.state_dict()
            elif then == "barrier":
                accelerator.wait_for_everyone()
            script.train(2)
            weights = accelerator.get_state_dict(script.model)
            accelerator.wait_for_everyone()
        return content_of(folder), weights

    assert_same(run(is_alone=True), run(is_alone=False))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("callers", [[0], [0, 2], [1, 2, 3]])
def test_any_ranks_of_any_group_get_the_whole_state(callers, rank):
    with accelerator_for(config_for(3, degree=2)) as accelerator:
        (script := Script(accelerator)).train(2)
        expected = accelerator.get_state_dict(script.model), script.optimizer.state_dict()["state"]
        if rank in callers:
            found = accelerator.get_state_dict(script.model), script.optimizer.state_dict()["state"]
            assert_same(found, expected)
        script.train(1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["safetensors", "torch.save", "halved", "converted", "moved"])
def test_the_models_own_state_dict_can_be_saved_in_stage_3(how, device):
    path = shared_folder() / "weights"
    with accelerator_for(config_for(3), device) as accelerator:
        (script := Script(accelerator)).train(2)
        expected, net = accelerator.get_state_dict(script.model), script.net
        if how in ("halved", "converted"):
            expected = {name: value.half() for name, value in expected.items()}
        if accelerator.is_main_process:
            net = net.half() if how == "converted" else net.cpu() if how == "moved" else net
            state = {n: v.half() if how == "halved" else v for n, v in net.state_dict().items()}
            (torch.save if how == "torch.save" else save_file)(state, path)
            assert_same((torch.load if how == "torch.save" else load_file)(path), expected)
        accelerator.wait_for_everyone()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("then", ["train", "barrier"])
@pytest.mark.parametrize("codec", ["none", "int8"])
def test_the_main_process_evaluates_alone_in_stage_3(codec, then, device):
    def run(evaluates):
        with accelerator_for(config_for(3, param_compression=codec), device) as accelerator:
            (script := Script(accelerator)).train(2)
            (plain := untied().to(accelerator.device)).load_state_dict(
                accelerator.get_state_dict(script.model)
            )
            for _ in range(2 if evaluates and accelerator.is_main_process else 0):
                script.net.to(accelerator.device)  # as a pipeline of diffusers does
                with torch.no_grad():
                    torch.testing.assert_close(script.net(script.tokens()), plain(script.tokens()))
            if then == "barrier":
                accelerator.wait_for_everyone()
            script.train(2)
            return accelerator.get_state_dict(script.model)

    assert_same(run(evaluates=True), run(evaluates=False))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", ["an edit after the save", "an edit by one rank", "an old copy"])
def test_rows_from_different_moments_are_never_put_together(case):
    with accelerator_for(config_for(3)) as accelerator:
        (script := Script(accelerator)).train(1)
        weight, is_main = script.net.head.weight.detach(), accelerator.is_main_process
        if case == "an old copy":
            weight = weight.half()
            script.train(1)
        elif (case == "an edit by one rank") == is_main:
            weight.mul_(2)
        if is_main:
            with pytest.raises(rtx.RTXError, match=r"by itself, but .*wait_for_everyone"):
                weight.clone()
        accelerator.wait_for_everyone()


@pytest.mark.ranks(2)
@stages
def test_the_model_of_a_run_that_has_ended_is_freed_on_all_ranks(stage):
    def train():
        with accelerator_for(config_for(stage)) as accelerator:
            (script := Script(accelerator)).train(1)
        return weakref.ref(script.net.positions)

    parameter, deadline = train(), time.monotonic() + 10
    while parameter() is not None and time.monotonic() < deadline:
        gc.collect()
    assert parameter() is None


def train_and_let_go(stage, ending):
    accelerator = rtx.accelerate.RTXAccelerator(config_for(stage), cpu=True)
    (script := Script(accelerator)).train(2)
    expected = accelerator.get_state_dict(script.model), script.optimizer.state_dict()["state"]
    if ending == "end_training":
        accelerator.end_training()
    elif ending == "destroy":
        dist.destroy_process_group()
    return (script, expected) if os.environ["RANK"] == "0" else (None, None)


def save_last(stage, ending, folder):
    script, expected = train_and_let_go(stage, ending)
    gc.collect()
    if script is not None:
        time.sleep(1)  # in which the other's script ends
        script.accelerator.save_state(folder)
        assert_same(content_of(Path(folder))[:2], expected)


@pytest.mark.parametrize(
    ("stage", "ending"), [(1, "return"), (3, "return"), (3, "end_training"), (2, "destroy")]
)
def test_ranks_that_have_ended_in_order_serve_rank_0(stage, ending, tmp_path):
    endings = launch(2, save_last, stage, ending, tmp_path)
    assert [each.code for each in endings] == [0, 0], endings


def leave_early(how):
    script, _ = train_and_let_go(3, "return")
    if script is not None:
        {"barrier": dist.barrier, "exit": partial(os._exit, 3), "step": partial(script.train, 1)}[
            how
        ]()


@pytest.mark.parametrize("how", ["barrier", "step", "exit"])
def test_they_do_not_wait_for_a_rank_0_that_waits_for_them_or_has_died(how):
    endings = launch(2, leave_early, how, limit=30)
    assert [each.code for each in endings] == [3 if how == "exit" else 1, 0], endings
