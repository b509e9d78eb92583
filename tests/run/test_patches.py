"""What `lightning-rtx run` does inside a stock program, on ranks that have done their imports."""

import abc
import contextlib
import importlib
import io
import os
import pickle
from functools import partial
from pathlib import Path
from unittest import mock

import lightning as L
import lightning_fabric
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import lightning_rtx as rtx
from lightning_rtx._health.at_exit import _open_rings
from lightning_rtx._run import bare_ddp, notices, obstacles, patches
from tests.compare import assert_same_on_all_ranks, bits, error, gathered
from tests.harness import EXACT, fresh_accelerate, sharded, shared_folder
from tests.harness.frameworks import training_arguments
from tests.run import stock


@contextlib.contextmanager
def under_run(config=None):
    """Gives a list, which afterwards holds the lines that all ranks have printed in our name."""
    importlib.import_module("transformers.trainer")
    folder, around, lines = shared_folder(), patches._around, []
    variables = {notices.FOLDER_VARIABLE: str(folder)}
    if config:
        rtx.RTXConfig(**config).save(path := Path(shared_folder(), f"{dist.get_rank()}.yaml"))
        variables["LIGHTNING_RTX_CONFIG"] = str(path)
    with contextlib.ExitStack() as stack:

        def until_the_end(owner, name):
            stack.callback(setattr, owner, name, getattr(owner, name))
            return around(owner, name)

        stack.enter_context(mock.patch.dict(os.environ, variables))
        stack.callback(_close_rings)
        printed = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        for name in ("lightning.pytorch", "pytorch_lightning"):
            utilities = importlib.import_module(f"{name}.utilities")
            say = partial(print, file=printed if dist.get_rank() == 0 else io.StringIO())
            stack.enter_context(mock.patch.object(utilities, "rank_zero_info", say))
        notices.say_left_alone.cache_clear()
        notices.note_training.cache_clear()
        with mock.patch.object(patches, "_around", until_the_end), mock.patch("atexit.register"):
            patches.install()
        yield lines
        dist.barrier()
        if dist.get_rank() == 0:
            notices.say_if_unused(folder)
    everyones = "".join(gathered(printed.getvalue())).splitlines()
    lines += [line for line in everyones if line.startswith("lightning-rtx:")]


def _close_rings():
    for ring in list(_open_rings):
        ring.close()
    bare_ddp._rings.clear()


def run(script):
    with fresh_accelerate():
        layers, written = script()
    assert_same_on_all_ranks(layers.parameters())
    return list(layers.parameters()), written


def moved(weights):
    start = stock.Net().layers.parameters()
    return torch.cat(
        [(new - old).detach().flatten() for new, old in zip(weights, start, strict=True)]
    )


class Polite(DDPStrategy):
    """A subclass whose override passes the call on."""

    def setup(self, trainer):
        super().setup(trainer)
        self.was_set_up = True


class Rude(DDPStrategy):
    def teardown(self):
        pass


class OwnAccelerator(Accelerator):
    def __init__(self, cpu):
        super().__init__(True, cpu=cpu)

    def backward(self, loss):
        super().backward(loss * 2)


def own_trainer(*args, **kwargs):
    import transformers

    class OwnTrainer(abc.ABC, transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.accelerator.backward(loss := model(**inputs)["loss"] * 2)
            return loss.detach()

    return OwnTrainer(*args, **kwargs)


TAKEN = {
    "auto": stock.trainer,
    "a ddp name": partial(stock.trainer, strategy="ddp_find_unused_parameters_true"),
    "a DDPStrategy": lambda: stock.trainer(strategy=DDPStrategy(static_graph=True)),
    "its subclass": lambda: stock.trainer(strategy=Polite()),
    "the older Trainer": partial(stock.trainer, pytorch_lightning, gradient_clip_val=1),
    "Fabric": stock.fabric,
    "Fabric with loss.backward": partial(stock.fabric, backward=torch.Tensor.backward),
    "the older Fabric": partial(stock.fabric, lightning_fabric, strategy="ddp"),
    "Accelerator": stock.accelerate,
    "Accelerator with DDP's arguments": partial(
        stock.accelerate, kwargs_handlers=[DistributedDataParallelKwargs(static_graph=True)]
    ),
    "Accelerator's subclass": partial(stock.accelerate, OwnAccelerator),
    "transformers": stock.transformers,
    "transformers' subclass": partial(stock.transformers, own_trainer),
    "bare DDP": stock.ddp,
    "bare DDP with views": partial(stock.ddp, gradient_as_bucket_view=True),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", TAKEN)
def test_a_stock_script_sends_a_third_of_the_bytes_and_ends_at_the_same_weights(name):
    expected, stocks = run(TAKEN[name])
    with under_run() as lines:
        found, ours = run(TAKEN[name])
    assert ours < stocks / 3
    assert error(moved(found), moved(expected)) < 0.02
    (line,) = lines
    assert "2 ranks on cpu, int8 ring" in line
    assert ("no skipping of bad steps" in line) == name.startswith("bare")
    with under_run(EXACT):
        assert error(moved(run(TAKEN[name])[0]), moved(expected)) < 1e-5


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["auto", "Fabric", "Accelerator", "transformers"])
def test_a_stock_script_gets_sharding_and_offload(name):
    expected, _ = run(TAKEN[name])
    with under_run(sharded(2) | {"offload": {"enable": True}}) as lines:
        found, _ = run(TAKEN[name])
    assert "sharding stage 2" in lines[0]
    assert error(moved(found), moved(expected)) < 1e-5


def add_hook(model):
    model.register_comm_hook(None, fp16_compress_hook)


def add_builtin_hook(model):
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)


FP16 = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
LEFT_ALONE = {
    "the Trainer's hook": lambda: stock.trainer(
        strategy=DDPStrategy(ddp_comm_hook=fp16_compress_hook)
    ),
    "Accelerate's hook": partial(stock.accelerate, kwargs_handlers=[FP16]),
    "bare DDP's hook": partial(stock.ddp, add_hook),
    "bare DDP's built-in hook": partial(stock.ddp, add_builtin_hook),
    "Rude.teardown does not call super()": lambda: stock.trainer(strategy=Rude()),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", LEFT_ALONE)
def test_a_program_that_is_left_alone_gets_stocks_bits_and_one_line(name):
    expected, _ = run(LEFT_ALONE[name])
    with under_run() as lines:
        assert bits(run(LEFT_ALONE[name])[0]) == bits(expected)
    (line,) = lines
    assert "left alone" in line
    assert (obstacles.OWN_HOOK if "hook" in name else name) in line


@pytest.mark.ranks(2)
def test_a_subclass_of_the_transformers_trainer_keeps_its_methods(tmp_path):
    import transformers

    class Mine(transformers.Trainer):
        def train(self):
            return "mine"

    with under_run(), fresh_accelerate():
        fitter = Mine(torch.nn.Linear(2, 2), training_arguments(tmp_path))
        assert isinstance(fitter, rtx.transformers.RTXTrainer)
        assert (type(fitter).train, fitter.train()) == (Mine.train, "mine")


@pytest.mark.ranks(2)
def test_a_hook_that_comes_after_prepare_gets_the_gradients():
    script = partial(stock.accelerate, prepared=add_hook)
    expected, _ = run(script)
    with under_run() as lines:
        assert bits(run(script)[0]) == bits(expected)
    assert sum(obstacles.OWN_HOOK in line for line in lines) == 1


@pytest.mark.ranks(1)
@pytest.mark.parametrize("script", ["trainer", "fabric", "accelerate", "transformers", "ddp"])
def test_one_device_is_left_alone(script):
    with under_run() as lines:
        run(getattr(stock, script))
    assert lines == ["lightning-rtx: the program is left alone, since it runs on one device."]


@pytest.mark.ranks(2)
def test_fsdp_and_deepspeed_are_left_alone():
    class DeepSpeedStrategy(DDPStrategy):
        __module__ = "lightning.pytorch.strategies.deepspeed"

    with under_run() as lines, fresh_accelerate():
        for kind in (DeepSpeedStrategy, FSDPStrategy):
            with mock.patch.object(
                _AcceleratorConnector, "_check_strategy_and_fallback"
            ):  # no card
                assert type(L.Trainer(strategy=kind(), **stock.shape()).strategy) is kind
    assert sorted(line.split()[-1] for line in lines) == ["DeepSpeedStrategy.", "FSDPStrategy."]
    sharded = mock.Mock(**{"distributed_type.value": "FSDP"})
    assert obstacles.of_accelerator(sharded) == "it asks for FSDP"


@pytest.mark.ranks(2)
def test_a_strategy_keeps_its_identity_its_class_and_its_arguments_through_a_pickle():
    with under_run():
        strategy = Polite(find_unused_parameters=True, process_group_backend="gloo")
        assert L.Trainer(strategy=strategy, **stock.shape()).strategy is strategy
        for each in (strategy, pickle.loads(pickle.dumps(strategy))):
            assert isinstance(each, Polite)
            assert isinstance(each, rtx.RTXStrategy)
            assert (each._ddp_kwargs, each.process_group_backend) == (
                {"find_unused_parameters": True},
                "gloo",
            )
        stock.trainer(strategy=(strategy := Polite()))
    assert strategy.was_set_up


@pytest.mark.ranks(2)
@pytest.mark.parametrize("script", ["trainer", "fabric", "accelerate", "transformers"])
def test_a_bad_batch_is_skipped_in_a_stock_script(script):
    samples = stock.data()
    samples[17] = torch.nan
    with mock.patch.object(stock, "data", return_value=samples), under_run():
        weights, _ = run(getattr(stock, script))
    assert 0 < moved(weights).norm() < torch.inf


@pytest.mark.ranks(2)
def test_a_script_that_uses_the_package_itself_keeps_its_own_settings():
    def with_own_ring():
        with rtx.Ring(compression="none") as ring:
            return stock.ddp(ring.attach)

    for script in [
        with_own_ring,
        lambda: stock.trainer(strategy=rtx.RTXStrategy(EXACT)),
        partial(stock.accelerate, partial(rtx.accelerate.RTXAccelerator, EXACT)),
        partial(stock.transformers, partial(rtx.transformers.RTXTrainer, rtx=EXACT)),
    ]:
        expected, _ = run(script)
        with under_run() as lines:
            assert bits(run(script)[0]) == bits(expected)
        assert all("exact ring" in line for line in lines)


@pytest.mark.ranks(4)
def test_bare_models_on_subgroups_average_within_them(rank):
    with under_run():
        group, _ = dist.new_subgroups(2)
        model = DistributedDataParallel(torch.nn.Linear(64, 64, bias=False), process_group=group)
        model(torch.full((64,), rank + 1.0)).sum().backward()
        assert bare_ddp._rings[group].stats.compression_ratio > 3
    assert error(model.module.weight.grad, torch.full((64, 64), [1.5, 3.5][rank // 2])) < 0.01


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("section", "field"), [("ring", "error_feedback"), ("sharding", "enable"), ("amp", "enable")]
)
def test_a_setting_that_a_bare_loop_cannot_get_is_refused(section, field):
    with (
        under_run({section: {field: True}}),
        pytest.raises(rtx.ConfigError, match=f"{section}.{field}=True cannot act on a bare"),
    ):
        stock.ddp()


@pytest.mark.ranks(2)
def test_a_program_that_never_trains_is_told_so():
    with under_run() as lines, fresh_accelerate():
        Accelerator(cpu=True).prepare(stock.Net())
    (line,) = lines
    assert "no process on this machine trained" in line
