"""A Trainer, a Fabric or an Accelerator that joins the ranks on which a test runs."""

import contextlib
import importlib
import logging
import os
import warnings
from unittest import mock

import lightning as L
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

import lightning_rtx as rtx
from lightning_rtx._comm import wait_for_cards
from lightning_rtx.testing._cards import trainer_shape
from tests.harness.configs import EXACT

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def as_loader(items):
    return DataLoader(items, batch_size=None, collate_fn=lambda item: item)


def stock_ddp(kind, **ddp):
    """A stock `DDPStrategy`, of the Trainer or of Fabric, that waits for DDP's broadcast.

    Lightning makes DDP on a new stream and orders nothing behind it, which is a race on a card.
    """
    name = "setup_module" if "fabric" in kind.__module__ else "_setup_model"

    def set_up(strategy, module):
        wait_for_cards()
        model = getattr(kind, name)(strategy, module)
        wait_for_cards()
        return model

    return type(kind.__name__, (kind,), {name: set_up})(**ddp)


def make_trainer(device="cpu", strategy=None, *, lightning=L.pytorch, **kwargs):
    """`lightning` is either import of the package."""
    logging.getLogger(lightning.__name__).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*does not have many workers.*")
    defaults = {"max_epochs": 1, "use_distributed_sampler": False, **QUIET}
    return lightning.Trainer(
        accelerator=device,
        strategy=strategy or rtx.RTXStrategy(EXACT),
        **trainer_shape() | defaults | kwargs,
    )


@contextlib.contextmanager
def fabric_for(strategy, device="cpu", *, make=L.Fabric, **kwargs):
    """A launched Fabric, for a strategy or its name."""
    fabric = make(strategy=strategy, accelerator=device, **trainer_shape() | kwargs)
    fabric.launch()
    yield fabric
    _close_ring(fabric.strategy)


@contextlib.contextmanager
def fresh_accelerate(device="cpu"):
    """Accelerate keeps its settings in the process. This gives it none, and takes them away."""

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    with mock.patch.dict(os.environ, ACCELERATE_USE_CPU=str(device == "cpu")):
        reset()
        try:
            yield
        finally:
            reset()


@contextlib.contextmanager
def accelerator_for(config, device="cpu", **kwargs):
    """An `RTXAccelerator`, or the stock class for a config of None."""
    with fresh_accelerate(device):
        is_stock = config is None
        made = (
            Accelerator(**kwargs) if is_stock else rtx.accelerate.RTXAccelerator(config, **kwargs)
        )
        yield made
        _close_ring(made)  # `end_training` would also end the ranks' process group


def _close_ring(owner):
    if ring := getattr(owner, "ring", None):
        ring.close()


def training_arguments(folder, kind="TrainingArguments", **kwargs):
    """For transformers. Make them inside `fresh_accelerate`."""
    import transformers

    defaults = {
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "train_sampling_strategy": "sequential",
    }
    kind, given = getattr(transformers, kind), defaults | kwargs
    if not hasattr(kind, name := "train_sampling_strategy"):  # which came with version 5
        sampler = SequentialSampler if given.pop(name) == "sequential" else RandomSampler
        importlib.import_module("transformers.trainer").RandomSampler = sampler
    return kind(str(folder), **given)


def on_machines_of(size):
    """A context in which the ranks seem to have been started on machines with so many each."""
    machine, place = divmod(dist.get_rank(), size)
    layout = {"LOCAL_WORLD_SIZE": size, "NODE_RANK": machine, "LOCAL_RANK": place}
    return mock.patch.dict(os.environ, {name: str(value) for name, value in layout.items()})
