import os
import signal
import time
from dataclasses import dataclass, replace

import pytest
import torch

import lightning_rtx as rtx
from tests.compare import bits
from tests.durability import scripts
from tests.durability.launcher import launch, weights_of
from tests.durability.test_saves import StartsAt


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
    assert [(each.code, each.result) for each in endings] == [(0, None)] * 2, endings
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


def test_under_a_torchrun_that_restarts_the_status_is_not_success(tmp_path):
    run = scripts.Run(tmp_path, events=Signal(ranks="1"))
    endings = launch(2, scripts.transformers, run, TORCHELASTIC_MAX_RESTARTS="1")
    assert [each.code for each in endings] == [143, 143]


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
