import itertools
import os
import signal
import subprocess
import time
from dataclasses import dataclass, replace

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

import lightning_rtx as rtx
from tests.compare import bits
from tests.durability import scripts
from tests.durability.launcher import launch, weights_of
from tests.durability.test_resume import SignalAt
from tests.durability.test_saves import StartsAt
from tests.trainer.kit import Regressor, batches, fit


@dataclass
class Signal(scripts.Events):
    """It comes from outside to the whole process group, in the first micro-batch of step 4."""

    number: int = signal.SIGTERM
    ranks: str = "01"

    def step(self, step, net):
        if step != 4 or os.environ["RANK"] not in self.ranks:
            return
        self.ranks, group = "", os.getpgid(0)
        if not (pid := os.fork()):
            os.setsid()
            os.killpg(group, self.number)
            os._exit(0)
        os.waitpid(pid, 0)
        time.sleep(0.2)


@pytest.mark.parametrize("script", scripts.SCRIPTS)
def test_a_signal_to_the_process_group_ends_the_step_and_saves(script, device, tmp_path):
    run = scripts.Run(tmp_path / "broken", device=device, workers=1)
    endings = launch(2, script, replace(run, events=Signal()))
    code = -signal.SIGTERM if script is scripts.transformers else 0  # as in stock
    assert [(each.code, each.result) for each in endings] == [(code, None)] * 2, endings
    resumed = weights_of(launch(2, script, replace(run, events=StartsAt(5))))
    assert bits(resumed) == bits(weights_of(launch(2, script, replace(run, folder=tmp_path))))


@pytest.mark.slow
def test_spawned_workers_outlive_the_signal_too(tmp_path):
    run = scripts.Run(tmp_path, workers=1, worker_context="spawn", events=Signal())
    (ending,) = launch(1, scripts.fabric, run)
    assert ending.code == 0, ending
    assert torch.load(tmp_path / "out/last.ckpt")["progress"] == {"step": 5}


@pytest.mark.parametrize("script", [scripts.fabric, scripts.accelerate])
def test_a_loop_that_never_reads_the_flag_ends_as_in_stock(script, tmp_path):
    run = scripts.Run(tmp_path, workers=1, reads_flag=False, events=Signal())
    assert [each.code for each in launch(2, script, run)] == [-signal.SIGTERM] * 2


def test_a_signal_to_one_rank_ends_all_as_it_would_have_ended_that_one(tmp_path):
    endings = launch(2, scripts.transformers, scripts.Run(tmp_path, events=Signal(ranks="1")))
    assert [each.code for each in endings] == [-signal.SIGTERM] * 2
    assert (tmp_path / "out/checkpoint-5/trainer_state.json").exists()


def with_own_handler(run):
    signal.signal(signal.SIGTERM, lambda *_: None)
    return scripts.transformers(run)


def test_a_transformers_script_that_handles_the_signal_itself_goes_on(tmp_path):
    assert weights_of(launch(2, with_own_handler, scripts.Run(tmp_path, events=Signal())))


class StuckAndSignalledTwice(scripts.Events):
    def step(self, step, net):
        if step == 2:
            kill = f"sleep 0.3; kill -TERM {os.getpid()}"
            subprocess.Popen(["sh", "-c", f"{kill}; {kill}"])
            sum(itertools.repeat(0))  # a loop in C, in which no handler of Python's runs


@pytest.mark.parametrize("script", [scripts.trainer, scripts.accelerate, scripts.transformers])
def test_a_second_sigterm_ends_a_stuck_process(script, tmp_path):
    (ending,) = launch(1, script, scripts.Run(tmp_path, events=StuckAndSignalledTwice()), limit=20)
    assert ending.code == -signal.SIGTERM


@pytest.mark.ranks(1)
def test_the_save_on_a_signal_does_not_write_through_a_link(tmp_path):
    class Plain(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            torch.save(checkpoint, path)

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_last="link")
    settings = {"callbacks": [saver, SignalAt(3)], "enable_checkpointing": True}
    with pytest.raises(SystemExit):
        fit(Regressor(), batches(0), plugins=[Plain()], **settings)
    steps = [torch.load(tmp_path / name)["global_step"] for name in ("step=2.ckpt", "last.ckpt")]
    assert steps == [2, 3]


def under_slurm(run):
    os.environ.update(SLURM_PROCID=os.environ["RANK"], SLURM_LOCALID=os.environ["RANK"])
    return scripts.trainer(run)


def test_slurms_requeue_signal_saves_at_the_steps_end_under_o2_and_sharding(tmp_path):
    (scontrol := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    scontrol.chmod(0o755)
    slurm = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NODEID": "0"}
    slurm |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "job", "PATH": f"{tmp_path}:/usr/bin:/bin"}
    config = {"amp": {"enable": True, "level": "o2"}, "sharding": {"enable": True, "stage": 2}}
    run = scripts.Run(tmp_path, config, events=Signal(signal.SIGUSR1, "1"))
    endings = launch(2, under_slurm, run, **slurm)
    assert [each.code for each in endings] == [0, 0], endings
    assert (tmp_path / "calls").read_text() == "requeue 7\n"
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt", weights_only=True)["global_step"] == 5


def plain_loop():
    torch.distributed.init_process_group("gloo")
    seen, mine = [], []
    signal.signal(signal.SIGTERM, lambda *_: mine.append(True))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer, scaler = torch.optim.SGD(model.parameters()), rtx.LossScaler(enable=False)
    for step in range(3):
        seen.append(scaler.should_stop)
        if (step, os.environ["RANK"]) == (1, "1"):
            signal.raise_signal(signal.SIGTERM)
        seen.append(scaler.should_stop)
        scaler.scale(model(torch.ones(2)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return seen, mine


def test_the_flag_turns_on_all_ranks_at_once_and_the_users_handler_still_runs():
    flags = [False] * 4 + [True] * 2
    assert [each.result for each in launch(2, plain_loop)] == [(flags, []), (flags, [True])]
