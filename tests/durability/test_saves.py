"""Saves that fail or are cut short, and disks that are not shared."""

import contextlib
import os
import re
import shutil
import signal
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration
from torch import nn

import lightning_rtx as rtx
from lightning_rtx._checkpoint import receiving
from lightning_rtx._comm import Communicator
from lightning_rtx._health import Health
from lightning_rtx.testing import spawn
from tests.compare import bits
from tests.durability import scripts
from tests.durability.faults import Fault
from tests.durability.launcher import launch, partial_files, weights_of
from tests.harness.frameworks import accelerator_for, fresh_accelerate, training_arguments

each_script = pytest.mark.parametrize("script", scripts.SCRIPTS)
FEEDBACK = {"ring": {"compression": "int4", "error_feedback": True}}


@pytest.mark.all_cases
@each_script
def test_a_run_that_is_killed_resumes_to_the_bits_of_an_unbroken_one(script, device, tmp_path):
    run = scripts.Run(tmp_path / "broken", FEEDBACK, device)
    impatient = {"ring": FEEDBACK["ring"] | {"timeout": 5}}  # NCCL does not notice a lost peer
    broken = replace(run, config=impatient, events=Fault("SIGKILL", 1, 4))
    first, second = launch(2, script, broken)
    codes = [1] if device == "cpu" else [1, -signal.SIGABRT]  # as NCCL's own watchdog ends it
    assert (first.code in codes, second.code) == (True, -signal.SIGKILL), (first, second)
    resumed = weights_of(launch(2, script, replace(run, events=StartsAt(3))))
    assert bits(resumed) == bits(weights_of(launch(2, script, replace(run, folder=tmp_path))))


@each_script
def test_a_failed_write_names_its_path_and_cause_and_harms_nothing(script, device, tmp_path):
    run = scripts.Run(tmp_path / "broken", FEEDBACK, device)
    first, second = launch(2, script, replace(run, events=Fault("failed write", 0, 4, 3000)))
    assert re.match(r"SaveError: The checkpoint .*out.*\[Errno 27\] File too large", first.error)
    assert "File too large" in second.error + second.log
    resumed = weights_of(launch(2, script, replace(run, events=StartsAt(3))))
    assert not partial_files(tmp_path)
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
    assert not partial_files(run.folder / "box0")
    assert not list(tmp_path.glob(".*"))  # the copy that the other box has received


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


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def save_twice_with_hooks(folder, has_second_save):
    """Rank 0 is killed in its second save, after both ranks' hooks have overwritten their files."""
    accelerator = rtx.accelerate.RTXAccelerator(cpu=True)
    net, rank = nn.Linear(4, 4), accelerator.process_index
    model, optimizer = accelerator.prepare(net, torch.optim.Adam(net.parameters()))
    with_rank_files(accelerator, net)

    def kill(*_):
        if has_second_save and optimizer.state[net.weight]["step"] == 2 and rank == 0:
            wait_until((folder.parent / "rank 1 has saved").exists)
            os.kill(os.getpid(), signal.SIGKILL)

    accelerator.register_save_state_pre_hook(kill)
    if not has_second_save:
        accelerator.load_state(folder)
        return net.weight, torch.load(folder / f"mine{rank}.pt"), torch.rand(1)
    for _ in range(2):
        accelerator.backward(model(torch.randn(4)).sum())
        optimizer.step()
        accelerator.save_state(folder)
        if not (first := folder.parent / f"first{rank}").exists():
            torch.save((net.weight, net.weight, torch.rand(1)), first)
    (folder.parent / f"rank {rank} has saved").touch()
    return None


def test_after_a_kill_the_hooks_files_and_the_random_states_are_those_of_the_weights(tmp_path):
    killed, other = launch(2, save_twice_with_hooks, tmp_path / "run", True)
    assert (killed.code, other.code) == (-signal.SIGKILL, 0)
    for rank, ending in enumerate(launch(2, save_twice_with_hooks, tmp_path / "run", False)):
        assert bits(ending.result) == bits(torch.load(tmp_path / f"first{rank}")), ending


def save_by_step(folder, hook_writes, is_killed):
    accelerator = rtx.accelerate.RTXAccelerator(cpu=True)
    net = prepared(accelerator, 1)
    found = sorted(folder.glob("step-*"))
    accelerator.wait_for_everyone()
    if found:
        accelerator.load_state(found[-1])
        return found[-1].name

    def hook(_models, _weights, path):
        if hook_writes:
            Path(path, "notes.txt").write_text("mine")
        if is_killed and path.name == "step-2" and accelerator.is_main_process:
            wait_until((path / "random_states_1.pkl").exists)
            os.kill(os.getpid(), signal.SIGKILL)

    accelerator.register_save_state_pre_hook(hook)
    for step in (1, 2):
        accelerator.save_state(folder / f"step-{step}")
    return net


@pytest.mark.parametrize("hook_writes", [False, True])
@pytest.mark.parametrize("has_journal", [True, False])
def test_a_new_folder_whose_save_was_killed_is_cleared_away(tmp_path, hook_writes, has_journal):
    folder, caches = tmp_path / "out", [str(tmp_path / name) for name in ("cache", "other")]
    launch(2, save_by_step, folder, hook_writes, True, XDG_CACHE_HOME=caches[0])
    cache = caches[not has_journal]  # which is lost if the run starts again in a new container
    start = partial(launch, 2, save_by_step, folder, hook_writes, False, XDG_CACHE_HOME=cache)
    if hook_writes or not has_journal:
        assert all(
            "was cut short" in e.error and "Start the script again" in e.error for e in start()
        )
    assert [each.result for each in start()] == ["step-1"] * 2
    assert [path.read_text() for path in folder.glob(".*step-2/notes.txt")] == [
        "mine"
    ] * hook_writes


@pytest.mark.ranks(2)
@pytest.mark.parametrize("first", [0, 1])
def test_no_rank_waits_for_another_in_a_save(rank, tmp_path, first):
    with accelerator_for({}) as accelerator:
        with_rank_files(accelerator, prepared(accelerator, 1))
        wait_until(lambda: rank == first or (tmp_path / "done").exists())
        accelerator.save_state(tmp_path / "run")
        assert (tmp_path / f"run/random_states_{rank}.pkl").exists()
        (tmp_path / "done").touch()
        accelerator.wait_for_everyone()
    assert len(list(tmp_path.glob("run/mine*"))) == 2
    assert not partial_files(tmp_path)


@pytest.mark.ranks(1)
def test_a_save_leaves_the_users_files_and_a_hook_finds_the_folder_as_it_was(tmp_path):
    own = {"scaler.pt": "means", "lightning_rtx.json": "{}", "custom_checkpoint_x.pkl": "mine"}
    (folder := tmp_path / ("long" * 60)).mkdir()
    for name, text in own.items():
        (folder / name).write_text(text)
    with accelerator_for({}) as accelerator:
        net, seen = prepared(accelerator, 1), []

        def hook(_models, _weights, path):
            seen.append((path, (path / "optimizer.bin").exists()))
            with (path / "log").open("a") as file:
                file.write("saved\n")
            (path / f"extra{len(seen)}").touch()

        accelerator.register_save_state_pre_hook(hook)
        for _ in range(2):
            accelerator.save_state(folder)
        nn.init.constant_(net.weight, 2)
        accelerator.save_model(net, folder)
        nn.init.zeros_(net.weight)
        accelerator.load_state(folder)
    assert seen == [(folder, False), (folder, True)]
    assert (net.weight == 2).all()
    own |= {"log": "saved\n" * 2, "extra1": "", "extra2": ""}
    assert {name: (folder / name).read_text() for name in own} == own


@pytest.mark.ranks(2)
def test_a_hooks_own_error_stays_as_it_is_and_the_next_save_works(rank, tmp_path):
    with accelerator_for({}) as accelerator:
        net, failure = prepared(accelerator, 1), FileNotFoundError("mine")
        with_rank_files(accelerator, net, mock.Mock(side_effect=[failure, None]))
        with pytest.raises(FileNotFoundError, match="mine"):
            accelerator.save_state(tmp_path / "run")
        assert accelerator.save_state(tmp_path / "run") == tmp_path / "run"
        accelerator.load_state(tmp_path / "run")
        assert {"mine0.pt", "mine1.pt"} < {*os.listdir(tmp_path / "run")}


@pytest.mark.ranks(2)
def test_a_stock_folder_on_a_shared_disk_is_loaded_in_place_while_it_changes(rank, tmp_path):
    with accelerator_for(None) as accelerator:
        prepared(accelerator, 1)
        accelerator.save_state(tmp_path)
    with accelerator_for({}) as accelerator:
        prepared(accelerator, 0)
        accelerator.register_load_state_pre_hook(hook := mock.Mock())
        accelerator.wait_for_everyone()
        stock = receiving._Copy.on_disk

        def look_in_turn(path):
            time.sleep(0.2 * rank)
            torch.save(torch.full((9 + rank,), rank), tmp_path / "samples.pt")
            return stock(path)

        with mock.patch.object(receiving._Copy, "on_disk", look_in_turn):
            accelerator.load_state(tmp_path)
        assert hook.call_args.args[1] == str(tmp_path)


@pytest.mark.ranks(3)
def test_lone_and_joint_saves_and_loads_follow_each_other(rank, tmp_path):
    with accelerator_for({}) as accelerator:
        net = prepared(accelerator, 1)
        with_rank_files(accelerator, net)
        if rank == 0:
            accelerator.save_state(tmp_path / "best")
        accelerator.save_state(tmp_path / "last")
        accelerator.wait_for_everyone()
        assert len(list(tmp_path.glob("best/mine*"))) == 1
        assert len(list(tmp_path.glob("last/mine*"))) == 3
        accelerator.wait_for_everyone()
        if rank == 0:
            accelerator.save_state(tmp_path / "last")
            accelerator.load_state(tmp_path / "best")
        accelerator.wait_for_everyone()
        assert [path.name for path in tmp_path.glob("last/*[0-9].p*")].count("mine1.pt") == 1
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
def test_automatic_names_keep_the_last_checkpoint_until_the_next_is_whole(rank, tmp_path):
    project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=1)
    with accelerator_for({}, project_config=project) as accelerator:
        seen, net = [], prepared(accelerator, 1)
        old = tmp_path / "checkpoints/checkpoint_0/model.safetensors"
        with_rank_files(accelerator, net, lambda: seen.append(old.exists()))
        for _ in range(2):
            accelerator.save_state()
        dist.barrier()
        assert rank or seen == [False, True]
        assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_1"]
        nn.init.zeros_(net.weight)
        accelerator.load_state()
        assert (net.weight == 1).all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("limit", [1, 2])
def test_rotation_is_stocks_when_each_start_counts_from_zero(tmp_path, limit):
    def starts(config, folder):
        found = []
        for saves in (4, 2, 1)[: 4 - limit]:
            project = ProjectConfiguration(str(folder), None, True, limit)
            with accelerator_for(config, project_config=project) as accelerator:
                net = prepared(accelerator, 0)
                if found:
                    accelerator.load_state()
                for _ in range(saves):
                    accelerator.wait_for_everyone()
                    net.weight.data += 1
                    accelerator.save_state()
                accelerator.wait_for_everyone()
                found.append((sorted(os.listdir(folder / "checkpoints")), int(net.weight[0, 0])))
                accelerator.wait_for_everyone()
        return found

    assert starts({}, tmp_path / "ours") == starts(None, tmp_path / "stock")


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
        return mock.patch.object(Health, "arrivals", side_effect=OSError("just before the save"))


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


class KilledInItsRandomState(scripts.Events):
    def saving(self, step):
        def save(_, path):
            Path(path).write_bytes(b"PK")
            wait_until(Path(f"out/checkpoint-{step}/lightning_rtx.manifest.json").exists)
            os.kill(os.getpid(), signal.SIGKILL)

        is_victim = os.environ["RANK"] == "1"
        return mock.patch("torch.save", save) if is_victim else contextlib.nullcontext()


def test_a_rank_that_is_killed_as_it_writes_its_random_state_does_not_block_the_resume(tmp_path):
    run = scripts.Run(tmp_path, epochs=1)
    _, killed = launch(2, scripts.transformers, replace(run, events=KilledInItsRandomState()))
    assert killed.code == -signal.SIGKILL
    assert weights_of(launch(2, scripts.transformers, replace(run, events=StartsAt(3))))
