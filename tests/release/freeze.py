"""Write tests/data/release_<version>/ with the installed package.

python -m tests.release.freeze
"""

import copy
import os
import pickle
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from tests.compare import noise
from tests.release import jobs

SETTINGS = {
    "ring": {"compression": "int4", "error_feedback": True, "bucket_mb": 2},
    "amp": {"enable": True, "level": "o2", "decr_ratio": 0.5, "custom_black_list": ["exp"]},
    "elasticity": {"enabled": True, "global_batch_size": 96, "micro_batch_sizes": [4, 8]},
    "gradient_merge": {"k_steps": 4},
    "recompute": {"enable": True, "checkpoints": ["blocks.*"]},
    "sharding": {"enable": True, "stage": 2, "tuning_range": [1, 2]},
    "qat": {"weight_bits": 4},
    "tuning": {"profile_end_step": 3},
}


LATER_SETTINGS = {
    "0.3.0": {
        "ring": {"algorithm": "ring"},
        "elasticity": {"shares": [3, 1], "recover_oom": True},
        "sharding": {"param_compression": "int8"},
        "offload": {"enable": True},
        "local_steps": {"every": 12, "outer_lr": 0.5},
    },
    "0.4.0": {
        "offload": {"frozen": True, "resident_gib": [2, 0.5]},
        "report": {"enable": False, "path": "report.html"},
    },
}
"""The fields that each release has added to its stored config."""


def config_of(release):
    sections = copy.deepcopy(SETTINGS)
    for since, added in LATER_SETTINGS.items():
        for name, fields in added.items() if jobs.has(release, since) else ():
            sections.setdefault(name, {}).update(fields)
    return rtx.RTXConfig(**sections)


def small_net():
    """Made of torch's classes alone, so that its pickle names nothing of the tests."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


@torch.no_grad()
def output_of(net):
    return net.eval()(noise(0, 5, 8, dtype=net[0].weight.dtype))


class Configured(L.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters()
        self.net = small_net()

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return jobs.sgd(self)


def write_checkpoints(rank, folder, scratch):
    os.chdir(folder)  # so that the files hold relative paths only
    weights = {}
    for name, job in jobs.JOBS.items():
        Path(name).mkdir(exist_ok=True)
        weights[name] = job.run(Path(name), scratch, resumes=False).weights
    if rank == 0:
        torch.save({name: weights[name] for name in jobs.LOSSY_JOBS}, "final_weights.pt")


def write_half_committed(rank, folder, scratch):
    """Save over an earlier checkpoint, and die when only the weights have taken their place."""
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = str(scratch)  # or the next accelerator would finish the save
    target, move = Path("half_committed"), shutil.move
    with mock.patch.object(jobs, "SAVED_AFTER", 3):
        jobs.HALF_COMMITTED.run(target, scratch, resumes=False)

    def move_and_die(source, destination):
        move(source, destination)
        if destination == target.resolve() / "model.safetensors":
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(shutil, "move", move_and_die):
        jobs.HALF_COMMITTED.run(target, scratch, resumes=False)


def write_pickles(rank, folder):
    os.chdir(folder)
    outputs = {}

    def store(name, module):
        torch.save(module, f"{name}.pt")
        outputs[name] = output_of(torch.load(f"{name}.pt", weights_only=False))

    module = Configured(config_of(folder.parent))
    trainer = jobs.make_trainer(jobs.QAT, max_epochs=1)
    trainer.fit(module, DataLoader(noise(1, 12, 8), 4))
    trainer.save_checkpoint("hyper_parameters.ckpt")
    store("trainer_qat", module.net)

    recompute = {"recompute": {"enable": True, "checkpoints": ["0"]}}
    o2 = {"amp": {"enable": True, "dtype": "bfloat16", "level": "o2"}}
    lists = {"amp": o2["amp"] | {"level": "o1", "custom_black_varnames": ["2"]}}
    for name, config in {"plain": {}, "recompute": recompute, "o2": o2, "lists": lists}.items():
        net = small_net()
        jobs.make_fabric(config).setup(net, jobs.sgd(net))
        store(f"fabric_{name}", net)
        with jobs.fresh_accelerate():
            net, accelerator = small_net(), rtx.accelerate.RTXAccelerator(config, cpu=True)
            model, _ = accelerator.prepare(net, jobs.sgd(net))
            # Accelerate's own autocast wrapper cannot be pickled.
            store(f"accelerate_{name}", accelerator.unwrap_model(model, keep_fp32_wrapper=False))
    torch.save(outputs, "outputs.pt")
    Path("config.pkl").write_bytes(pickle.dumps(config_of(folder.parent)))
    Path("plan.pkl").write_bytes(pickle.dumps(rtx.BatchPlan(12, 3, 2, 2, [1, 2, 3])))
    write_objects()


def write_objects():
    """Scripts also pickle the objects that run their training, as with `torch.save(locals())`."""
    scaler = rtx.LossScaler(init_loss_scaling=64, decr_ratio=0.25)
    scaler.set_scale(512)
    objects = {
        "scaler": scaler,
        "strategy": rtx.RTXStrategy(jobs.FEEDBACK),
        "fabric_strategy": rtx.fabric.RTXStrategy(jobs.FEEDBACK),
        "precision": rtx.RTXPrecision("16-mixed", init_loss_scaling=512),
        "callback": rtx.ElasticityCallback(global_batch_size=12),
    }
    with jobs.fresh_accelerate():
        objects["accelerator"] = rtx.accelerate.RTXAccelerator(jobs.FEEDBACK, cpu=True)
        for name, each in objects.items():
            Path(f"{name}.pkl").write_bytes(pickle.dumps(each))


def write_wrapper(rank, folder):
    """What a script holds in place of DDP until the tuner has run."""
    with jobs.fresh_accelerate():
        accelerator = rtx.accelerate.RTXAccelerator({"tuning": {"enable": True}}, cpu=True)
        wrapper = accelerator.prepare(small_net())
    if rank == 0:
        torch.save(wrapper, folder / "wrapper.pt")


def main():
    folder = jobs.DATA / f"release_{rtx.__version__}"
    (folder / "pickles").mkdir(parents=True)  # a release that is stored is never rewritten
    config_of(folder).save(folder / "config.yaml")
    with tempfile.TemporaryDirectory() as scratch:
        rtx.testing.spawn(write_checkpoints, 2, folder, Path(scratch))
        with pytest.raises(RuntimeError, match="died with exit code -9"):
            rtx.testing.spawn(write_half_committed, 2, folder, Path(scratch))
    rtx.testing.spawn(write_pickles, 1, folder / "pickles")
    rtx.testing.spawn(write_wrapper, 2, folder / "pickles")


if __name__ == "__main__":
    main()
