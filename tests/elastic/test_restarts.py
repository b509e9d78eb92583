"""Signals, kills and torchrun."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_rtx.testing import spawn
from tests.compare import bits
from tests.elastic.kit import Noting, shuffled, train, trained_on
from tests.package.scripts import ROOT, free_port


class SignalAt(L.Callback):
    def __init__(self, rank, batch):
        self.rank, self.batch = rank, batch

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.global_rank, batch_idx) == (self.rank, self.batch):
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("culprit", [0, 1])
def test_sigterm_to_one_rank_ends_all_after_that_step_with_a_checkpoint(device, tmp_path, culprit):
    def run(module, *callbacks):
        callbacks = [ModelCheckpoint(tmp_path), *callbacks]
        train(
            device, module, None, None, callbacks, {"ckpt_path": "last"}, enable_checkpointing=True
        )

    with pytest.raises(SIGTERMException):
        run(first := Noting(), SignalAt(culprit, 2))
    run(second := Noting())
    assert (sorted(first.seen), min(second.seen)) == ([0, 1], 2)
    assert bits(second.parameters()) == bits(train(device)[0].parameters())


@pytest.mark.ranks(2)
def test_sigterm_without_checkpointing_just_ends():
    with pytest.raises(SIGTERMException):
        train(module=(module := Noting()), callbacks=[SignalAt(1, 0)])
    assert sorted(module.seen) == [0]


class Fatal:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


def save_twice(rank, path, last):
    module, trainer, _ = train(max_epochs=1)
    trainer.save_checkpoint(path)
    module.on_save_checkpoint = lambda checkpoint: checkpoint.update(last=last())
    trainer.save_checkpoint(path)


def test_a_kill_during_a_save_leaves_the_previous_checkpoint(tmp_path):
    path = tmp_path / "last.ckpt"
    with pytest.raises(RuntimeError, match="exit code -9"):
        spawn(save_twice, 1, path, Fatal)
    assert torch.load(path, weights_only=True)["global_step"] == 4
    assert len(list(tmp_path.iterdir())) == 2
    spawn(save_twice, 1, path, int)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_a_torchrun_job_grows_loses_a_machine_and_ends_as_the_unbroken_run(tmp_path):
    port, log = free_port(), tmp_path / "log"

    def agent(is_host):
        timing = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"
        command = f"""-m torch.distributed.run --nnodes=1:2 --nproc-per-node=1 --max-restarts=3
            --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port} --rdzv-id=job
            --local-addr=127.0.0.1 --rdzv-conf=is_host={is_host},{timing} -m tests.elastic.job"""
        process = subprocess.Popen(
            [sys.executable, *command.split(), tmp_path],
            cwd=ROOT,
            env=os.environ
            | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"},
            stdout=stack.enter_context(log.open("a")),
            stderr=subprocess.STDOUT,
        )
        stack.callback(process.wait, 60)
        stack.callback(process.terminate)
        return process

    def wait_for(name):
        deadline = time.monotonic() + 90
        while not ((path := tmp_path / name).exists() and path.read_text()):
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        return tuple(map(int, path.read_text().split()))

    with contextlib.ExitStack() as stack:
        first = agent(1)
        wait_for("step3-on1-rank0")
        second = agent(0)
        workers = [wait_for(f"step7-on2-rank{rank}") for rank in (0, 1)]
        (victim,) = [pid for pid, parent in workers if parent == second.pid]
        second.kill()
        os.kill(victim, signal.SIGKILL)
        (tmp_path / "killed").touch()
        assert first.wait(120) == 0, log.read_text()
    assert (tmp_path / "step4-on2-rank0").exists()  # the restart's SIGTERM saved step 3
    assert (tmp_path / "step6-on1-rank0").exists()
    expected = trained_on(shuffled(range(3))).state_dict()
    torch.testing.assert_close(torch.load(tmp_path / "final.pt"), expected, atol=1e-5, rtol=0)
