"""Saves that fail or are cut short, and disks that are not shared."""

import contextlib
import os
import shutil
import signal
import time
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file
from torch import nn

import lightning_rtx as rtx
from lightning_rtx._comm import Communicator
from lightning_rtx._comm.barrier import StoreBarrier
from lightning_rtx._durable import Draft
from lightning_rtx._session import receiving
from lightning_rtx.testing import spawn
from tests.compare import bits
from tests.durability import scripts
from tests.durability.faults import Fault
from tests.durability.launcher import launch, partial_files, weights_of
from tests.harness.frameworks import accelerator_for, fresh_accelerate, training_arguments

each_script = pytest.mark.parametrize("script", scripts.SCRIPTS)
FEEDBACK = {"ring": {"compression": "int4", "error_feedback": True}}


@each_script
def test_a_failed_write_names_its_path_and_cause_on_all_ranks_and_harms_nothing(
    script, device, tmp_path
):
    run = scripts.Run(tmp_path / "broken", FEEDBACK, device)
    for ending in launch(2, script, replace(run, events=Fault("failed write", 0, 4, 3000))):
        assert "SaveError: The checkpoint " in ending.error
        assert "out" in ending.error
        assert "on rank 0, [Errno 27] File too large" in ending.error
    assert not partial_files(tmp_path)
    resumed = weights_of(launch(2, script, replace(run, events=StartsAt(3))))
    assert bits(resumed) == bits(weights_of(launch(2, script, replace(run, folder=tmp_path))))


class StartsAt(scripts.Events):
    def __init__(self, first):
        self.first = first

    def step(self, step, net):
        assert self.first in (step, None)
        self.first = None


@each_script
@pytest.mark.parametrize("other_box", ["as it was left", "empty"])
def test_a_box_without_the_checkpoint_gets_it_from_rank_zero(script, other_box, device, tmp_path):
    if script is scripts.accelerate and other_box == "empty":
        script = always_loading
    run, boxes = (
        scripts.Run(tmp_path / "a", FEEDBACK, device, has_own_disks=True),
        {"TMPDIR": str(tmp_path)},
    )
    launch(2, script, replace(run, events=Fault("SIGTERM", 1, 4)), **boxes)
    if other_box == "empty":
        shutil.rmtree(run.folder / "box1")
    resumed = weights_of(launch(2, script, replace(run, events=StartsAt(5)), **boxes))
    assert bits(resumed) == bits(weights_of(launch(2, script, replace(run, folder=tmp_path / "b"))))
    assert not partial_files(tmp_path)


def always_loading(run):
    """A script that is told on its command line to resume."""
    if (run.folder / "box0/out").exists():
        (run.enter() / "logs").mkdir(parents=True, exist_ok=True)
    return scripts.accelerate(run)


@pytest.mark.parametrize("script", [scripts.trainer, scripts.transformers])
def test_if_only_another_rank_has_a_checkpoint_all_raise(script, tmp_path):
    run = scripts.Run(tmp_path, has_own_disks=True, epochs=1)
    weights_of(launch(2, script, run))
    shutil.rmtree(tmp_path / "box1")
    (tmp_path / "box0").rename(tmp_path / "box1")
    assert all("but rank 0 has none" in ending.error for ending in launch(2, script, run))


def test_a_file_travels_in_bounded_pieces_and_a_stale_copy_is_not_used(tmp_path):
    spawn(receive_a_file, 3, tmp_path)


def receive_a_file(rank, tmp_path):
    (tmp_path / f"box{rank}").mkdir()
    os.chdir(tmp_path / f"box{rank}")
    path = Path("last.ckpt")
    if rank < 2:
        torch.save(torch.arange(5000) + rank, path)
    comm = Communicator.of()
    with (
        mock.patch.object(receiving, "PIECE_BYTES", 4096),
        mock.patch.object(comm, "broadcast", wraps=comm.broadcast) as broadcast,
        warnings.catch_warnings(record=True) as caught,
        receiving.checkpoint_of_rank_zero(comm, path, is_latest=True) as found,
    ):
        assert torch.equal(torch.load(found), torch.arange(5000))
    assert max(call.args[0].nbytes for call in broadcast.call_args_list) == 4096
    assert sum("another save" in str(each.message) for each in caught) == (rank == 1)
    dist.barrier()
    assert found.exists() == (rank == 0)


def prepared(accelerator, value):
    net = nn.Linear(4, 4)
    nn.init.constant_(net.weight, value)
    accelerator.prepare(net, torch.optim.Adam(net.parameters()))
    return net


def with_rank_files(accelerator, net, before=lambda: None):
    def save(_models, _weights, folder):
        before()
        torch.save(net.weight, Path(folder, f"mine{accelerator.process_index}.pt"))

    accelerator.register_save_state_pre_hook(save)


def kill_rank_1_in_its_second_save(folder, is_before):
    accelerator = rtx.accelerate.RTXAccelerator({"ring": {"timeout": 2}}, cpu=True)
    net = prepared(accelerator, 1)

    def before():
        if accelerator.process_index and net.weight[0, 0] == 2:
            time.sleep(0.5)  # by which time rank 0 has written all of its files
            os.kill(os.getpid(), signal.SIGKILL)

    with_rank_files(accelerator, net, before)
    accelerator.save_state(folder)
    nn.init.constant_(net.weight, 2)
    if is_before:
        before()
    accelerator.save_state(folder)


@pytest.mark.parametrize("is_before", [False, True])
def test_a_save_waits_for_each_ranks_own_files(tmp_path, is_before):
    first, _ = launch(2, kill_rank_1_in_its_second_save, tmp_path / "run", is_before)
    assert "lost contact with rank 1 " in first.error
    assert [torch.load(tmp_path / f"run/mine{rank}.pt")[0, 0] for rank in (0, 1)] == [1, 1]
    assert not partial_files(tmp_path)


@pytest.mark.ranks(2)
def test_a_hook_that_fails_on_one_rank_fails_all_and_the_next_save_works(rank, tmp_path):
    with accelerator_for({}) as accelerator:
        net, failures = prepared(accelerator, 1), [KeyError("mine")] * rank
        with_rank_files(accelerator, net, mock.Mock(side_effect=[*failures, None, None]))
        with pytest.raises(KeyError if rank else OSError, match="mine"):
            accelerator.save_state(tmp_path / "run")
        accelerator.wait_for_everyone()
        assert os.listdir(tmp_path) == []
        accelerator.wait_for_everyone()
        assert accelerator.save_state(tmp_path / "run") == tmp_path / "run"
        assert {"mine0.pt", "mine1.pt"} < {*os.listdir(tmp_path / "run")}


@pytest.mark.ranks(2)
def test_an_interrupt_on_one_rank_is_the_cause_that_the_others_give(rank, tmp_path):
    def before():
        if rank:
            raise KeyboardInterrupt
        time.sleep(0.3)

    with accelerator_for({}) as accelerator:
        with_rank_files(accelerator, prepared(accelerator, 1), before)
        with pytest.raises(KeyboardInterrupt if rank else OSError) as caught:
            accelerator.save_state(tmp_path / "run")
        assert rank or "on rank 1, KeyboardInterrupt()" in str(caught.value)
        accelerator.wait_for_everyone()


@pytest.mark.ranks(3)
def test_lone_and_joint_saves_and_loads_follow_each_other(rank, tmp_path):
    with accelerator_for({}) as accelerator:
        net = prepared(accelerator, 1)
        with_rank_files(accelerator, net)
        if rank == 0:
            accelerator.save_state(tmp_path / "best")
        accelerator.save_state(tmp_path / "last")
        assert len(list(tmp_path.glob("best/mine*"))) == 1
        assert len(list(tmp_path.glob("last/mine*"))) == 3
        accelerator.wait_for_everyone()
        if rank == 0:
            accelerator.save_state(tmp_path / "last")
            accelerator.load_state(tmp_path / "best")
        accelerator.wait_for_everyone()
        assert [path.name for path in tmp_path.glob("last/*[0-9].p*")].count("mine1.pt") == 0
        with accelerator.main_process_first():
            accelerator.load_state(tmp_path / "last")
        accelerator.wait_for_everyone()


@pytest.mark.ranks(3)
def test_ranks_that_have_prepared_no_model_do_not_remove_each_others_files(rank, tmp_path):
    with accelerator_for({}) as accelerator:
        accelerator.register_for_checkpointing(progress := scripts.Progress())
        for progress.step in range(3):
            time.sleep(0.05 * rank)
            accelerator.save_state(tmp_path / "run")
            accelerator.wait_for_everyone()
        assert torch.load(tmp_path / "run/custom_checkpoint_0.pkl") == {"step": 2}
        accelerator.load_state(tmp_path / "run")


@pytest.mark.ranks(2)
def test_a_rank_that_comes_very_late_still_adds_its_files(rank, tmp_path):
    with (
        accelerator_for({}) as accelerator,
        mock.patch("lightning_rtx._comm.barrier.PATIENCE_SECONDS", 0.1),
    ):
        with_rank_files(accelerator, prepared(accelerator, 1))
        time.sleep(rank)
        accelerator.save_state(tmp_path / "run")
        accelerator.wait_for_everyone()
        assert len(list(tmp_path.glob("run/mine*"))) == 2
        accelerator.load_state(tmp_path / "run")


@pytest.mark.ranks(2)
def test_automatic_names_keep_the_last_checkpoint_until_the_next_is_whole(rank, tmp_path):
    project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=1)
    with accelerator_for({}, project_config=project) as accelerator:
        seen, net = [], prepared(accelerator, 1)
        with_rank_files(accelerator, net, lambda: seen.append(sorted(tmp_path.glob("ch*/*"))))
        for _ in range(2):
            accelerator.save_state()
        dist.barrier()
        assert seen == [[], [tmp_path / "checkpoints/checkpoint_0"]]
        assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_1"]
        nn.init.zeros_(net.weight)
        accelerator.load_state()
        assert (net.weight == 1).all()


@pytest.mark.ranks(2)
def test_a_folder_passes_to_the_stock_accelerator_and_back(tmp_path):
    for value, config in enumerate([{}, None, {}]):
        with accelerator_for(config) as accelerator:
            net = prepared(accelerator, -1)
            if value:
                accelerator.load_state(tmp_path)
                assert (net.weight == value - 1).all()
            accelerator.backward(net(torch.ones(4)).sum())
            accelerator._optimizers[0].step()
            nn.init.constant_(net.weight, value)
            dist.barrier()
            accelerator.save_state(tmp_path)
            dist.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_checkpoint_and_a_subclasss_own_files_are_in_their_place(
    rank, tmp_path, only_model
):
    import transformers

    class Theirs(transformers.Trainer):
        def _save_checkpoint(self, *args):
            super()._save_checkpoint(*args)
            dist.barrier()
            Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", f"{rank}").touch()

        def evaluate(self, *_, **__):
            self.control.should_evaluate = False
            return {"eval_loss": abs(self.state.global_step - 4)}

    class Mine(rtx.transformers.RTXTrainer, Theirs):
        pass

    with fresh_accelerate(), contextlib.ExitStack() as stack:
        settings = dict.fromkeys(["save_strategy", "eval_strategy"], "steps")
        settings |= {"save_steps": 2, "eval_steps": 2, "max_steps": 8, "save_total_limit": 2}
        arguments = training_arguments(
            tmp_path, load_best_model_at_end=True, save_only_model=only_model, **settings
        )
        net = scripts.Net(scripts.Run(tmp_path), int)
        fitter = Mine(net, arguments, train_dataset=scripts.DATA, eval_dataset=scripts.DATA)
        fitter.train()
        stack.callback(fitter.accelerator.ring.close)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-4", "checkpoint-8"]
    for folder in tmp_path.iterdir():
        state = transformers.TrainerState.load_from_json(folder / "trainer_state.json")
        assert state.best_model_checkpoint == str(tmp_path / "checkpoint-4")
        assert (folder / str(rank)).exists()
    assert fitter.state.best_model_checkpoint == str(tmp_path / "checkpoint-4")


class LostBeforeASave(scripts.Events):
    def saving(self, step):
        """Rank 1 fails after the framework's own collectives, which would tell rank 0."""
        if os.environ["RANK"] != "1":
            return contextlib.nullcontext()
        return mock.patch.object(StoreBarrier, "meet", side_effect=OSError("just before the save"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "earlier_epochs"), [(scripts.transformers, 0), (scripts.accelerate, 1)]
)
def test_a_starts_first_save_is_not_made_without_a_lost_rank(script, earlier_epochs, tmp_path):
    """It would lack that rank's residuals, and replace a checkpoint that has them."""
    run = scripts.Run(tmp_path / "broken", FEEDBACK)
    expected = weights_of(launch(2, script, replace(run, folder=tmp_path / "unbroken")))
    if earlier_epochs:
        weights_of(launch(2, script, replace(run, epochs=earlier_epochs)))
    survivor, _ = launch(2, script, replace(run, events=LostBeforeASave()))
    assert "just before the save" in survivor.error
    assert bits(weights_of(launch(2, script, run))) == bits(expected)


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def write_after_the_draft_is_gone(fault, folder, outlives_rank_zero):
    accelerator = rtx.accelerate.RTXAccelerator({"ring": {"timeout": 3}}, cpu=True)
    accelerator.prepare(nn.Linear(2, 2))
    rank, pids = accelerator.process_index, Communicator.of().all_gather_object(os.getpid())

    def hook(models, weights, path):
        # A rank that came after the removal would make the draft anew, and wait below for ever.
        (folder / f"has draft {rank}").touch()
        wait_until(lambda: len(list(folder.glob("has draft *"))) == 3)
        if rank == 2 and fault == "SIGKILL":
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 2:
            raise ValueError("a fault in the hook")
        # After a kill, rank 0 is the one that gives up and removes the draft.
        if rank == 1 or fault != "SIGKILL":
            wait_until(lambda: not Path(path).exists())
        if rank == 1 and outlives_rank_zero:
            wait_until(lambda: not psutil.pid_exists(pids[0]))
        time.sleep(0.5 * rank)

    accelerator.register_save_state_pre_hook(hook)
    accelerator.save_state(folder / "out")


@pytest.mark.parametrize("outlives_rank_zero", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("exception", "on rank 2, ValueError"), ("SIGKILL", "lost contact with rank 2 ")],
)
def test_a_rank_that_finds_the_draft_gone_names_the_first_cause(
    fault, cause, outlives_rank_zero, tmp_path
):
    arguments = fault, tmp_path, outlives_rank_zero
    for ending in launch(3, write_after_the_draft_is_gone, *arguments, limit=30)[:2]:
        assert (ending.code, cause in ending.error) == (1, True), ending
    assert not (tmp_path / "out").exists()
    assert not partial_files(tmp_path)


def begin_after_the_draft_is_gone(folder):
    accelerator = rtx.accelerate.RTXAccelerator(cpu=True)
    net, has_failed = prepared(accelerator, 1), folder / "has failed"
    accelerator.save_state(folder / "out")
    accelerator.wait_for_everyone()
    nn.init.constant_(net.weight, 2)

    def late_draft(*args):
        wait_until(has_failed.exists)
        return Draft(*args)

    if accelerator.process_index < 2:
        with mock.patch("lightning_rtx._session.saving.Draft", late_draft):
            accelerator.save_state(folder / "out")
    else:
        accelerator.register_save_state_pre_hook(mock.Mock(side_effect=ValueError("in the hook")))
        try:
            accelerator.save_state(folder / "out")
        finally:
            has_failed.touch()


def test_a_draft_that_slower_ranks_make_anew_does_not_replace_the_checkpoint(tmp_path):
    for ending in launch(3, begin_after_the_draft_is_gone, tmp_path)[:2]:
        assert (ending.code, "on rank 2, ValueError" in ending.error) == (1, True), ending
    assert (load_file(tmp_path / "out/model.safetensors")["weight"] == 1).all()
    assert not partial_files(tmp_path)
