"""Scripts for Accelerate that save on one rank, leave batches out, copy things, or run twice."""

import contextlib
import copy
import gc
import io
import pickle
import pickletools
import weakref

import pytest
import torch
from accelerate.utils import DistributedDataParallelKwargs
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from tests.compare import assert_same_on_all_ranks, gathered, noise
from tests.drop_in import scripts
from tests.drop_in.scripts import loss_of, network, samples, sgd
from tests.harness import accelerator_for, assert_close, exact, sharded
from tests.harness.job import shared_folder

pytestmark = pytest.mark.ranks(2)
FEEDBACK = {"ring": {"compression": "int4", "error_feedback": True, "timeout": 30}}


def wide():
    """Large enough that its gradients are compressed."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 128), nn.Linear(128, 2))


def train(accelerator, net, after_step=lambda index: None, resume=None, start=0):
    loader = DataLoader(samples(), 4)
    model, optimizer, loader = accelerator.prepare(
        net, torch.optim.SGD(net.parameters(), 0.01), loader
    )
    if resume:
        accelerator.load_state(resume)
    for index, batch in list(enumerate(loader))[start:]:
        accelerator.backward(loss_of(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        after_step(index)
    return net


def saving_alone(accelerator, folder, waits):
    def after_step(index):
        if index == 2 and accelerator.is_main_process:
            accelerator.save_state(folder)
        if waits:
            accelerator.wait_for_everyone()

    return after_step


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("amp", [{}, {"enable": True, "level": "o2", "init_loss_scaling": 8}])
def test_the_main_process_may_save_alone(amp, waits):
    folder = shared_folder()
    with accelerator_for(exact(amp=amp)) as accelerator:
        train(accelerator, network(), saving_alone(accelerator, folder, waits))
        expected = accelerator.get_state_dict(accelerator._models[0])
    with accelerator_for(exact(amp=amp)) as accelerator:
        train(accelerator, network(), resume=folder, start=3)
        assert_close(accelerator.get_state_dict(accelerator._models[0]), expected, 0)


@pytest.mark.parametrize("waits", [False, True])
def test_a_lone_save_with_error_feedback_says_what_it_lacks_and_loads(rank, waits):
    folder = shared_folder()
    with accelerator_for(FEEDBACK) as accelerator, pytest.WarningsRecorder(_ispytest=True) as said:
        expected = train(accelerator, wide(), saving_alone(accelerator, folder, waits))
    assert any("let every rank save" in str(each.message) for each in said) == (rank == 0)
    with accelerator_for(FEEDBACK) as accelerator:
        found = train(accelerator, wide(), resume=folder, start=3)
    assert_close(found, expected, 0.02)
    assert_same_on_all_ranks(found.parameters())


@pytest.mark.parametrize("stage", [1, 3])
def test_a_lone_save_with_sharding_resumes_in_stock_and_the_run_goes_on(stage):
    folder = shared_folder() / "saved"

    def after_step(index):
        if index == 2 and accelerator.is_main_process:
            accelerator.save_state(folder)

    with accelerator_for(sharded(stage)) as accelerator:
        found = accelerator.get_state_dict(train(accelerator, network(), after_step))
    with accelerator_for(None) as accelerator:
        assert_close(found, train(accelerator, network()))
    with accelerator_for(None) as accelerator:
        assert_close(found, train(accelerator, network(), resume=folder, start=3))


def test_all_ranks_may_load_right_after_they_have_saved():
    with accelerator_for(FEEDBACK) as accelerator:

        def after_step(index):
            accelerator.save_state(folder / str(index))
            accelerator.load_state(folder / str(index))

        folder = shared_folder()
        found = train(accelerator, wide(), after_step)
    with accelerator_for(FEEDBACK) as accelerator:
        assert_close(found, train(accelerator, wide()), 0)


class Fragile(nn.Sequential):
    """It has a buffer, which DDP broadcasts in each forward."""

    def __init__(self):
        super().__init__(*network())
        self.register_buffer("offset", torch.zeros(()))

    def forward(self, inputs, fails=False):
        outputs = super().forward(inputs)
        if fails:
            raise ValueError("a bad sample")
        return outputs


@pytest.mark.parametrize("run", [scripts.fabric, scripts.accelerate])
@pytest.mark.parametrize("find_unused", [False, True])
@pytest.mark.parametrize("forward", ["left out", "raises", "finishes"])
def test_a_loss_of_none_weighs_nothing_however_far_the_forward_came(
    run, forward, find_unused, rank
):
    def script(run, batch, index):
        both = gathered(batch)
        if rank == 0 or index not in (0, 1, 4):
            run.backward(loss_of(run.model, batch))
        else:
            if forward != "left out":
                with contextlib.suppress(ValueError):
                    run.model(batch[0], forward == "raises")
            run.backward(None)
        run.step(run.optimizer)
        run.optimizer.zero_grad()
        used = both[:1] if index in (0, 1, 4) else both
        (sum(loss_of(expected, each) for each in used) / len(used)).backward()
        optimizer.step()
        optimizer.zero_grad()

    (optimizer,) = sgd(expected := Fragile())
    assert_close(run(script, exact(), Fragile, find_unused_parameters=find_unused).net, expected)


@pytest.mark.parametrize("empty", ["num_items=0", "None", "None without a forward"])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=str)
def test_an_empty_pass_sends_several_models_buckets_in_the_others_order(empty, order, rank):
    """The models have one shape, so that their buckets could be mixed up without an error."""

    def loss(models, step):
        hidden = noise(step, 4, 16)
        for index in order:
            hidden = models[index](hidden).tanh()
        return hidden.square().sum()

    torch.manual_seed(0)
    expected = copy.deepcopy(nets := nn.ModuleList(nn.Linear(16, 16) for _ in order))
    with accelerator_for(exact()) as accelerator:
        *models, optimizer = accelerator.prepare(*nets, *sgd(nets))
        for step in range(6):
            if rank == 0 or not step:
                accelerator.backward(loss(models, step), num_items=1)
            elif empty == "num_items=0":
                accelerator.backward(loss(models, step), num_items=0)
            else:
                "without" in empty or loss(models, step)
                accelerator.backward(None)
            optimizer.step()
            optimizer.zero_grad()
    (optimizer,) = sgd(expected)
    for step in range(6):
        loss(expected, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(nets, expected)


def modules_named_by(value):
    torch.save(value, buffer := io.BytesIO())
    buffer.seek(0)
    stream = torch._C.PyTorchFileReader(buffer).get_record("data.pkl")
    return {text for op, text, _ in pickletools.genops(stream) if op.name == "GLOBAL"}


@pytest.mark.parametrize("run", scripts.FRONT_ENDS)
def test_a_model_can_be_copied_in_the_middle_of_a_run(run):
    def script(run, batch, index):
        run.backward(loss_of(run.model, batch))
        run.step(run.optimizer)
        run.optimizer.zero_grad()
        if index == 2 and run.scaler:
            copies = [copy.deepcopy(run.model), AveragedModel(run.model)]
            copies += [pickle.loads(pickle.dumps(each)) for each in (run.model, run.net)]
            with torch.no_grad():
                assert all(each(batch[0]).equal(run.net(batch[0])) for each in copies)
            assert not [name for name in modules_named_by(run.net) if "lightning_rtx" in name]

    make = lambda: nn.Sequential(nn.BatchNorm1d(8).eval(), network())  # noqa: E731
    assert_close(run(script, exact(), make).net, run(script, None, make).net)


@pytest.mark.parametrize(
    "config", [FEEDBACK, exact(elasticity={"enabled": True, "global_batch_size": 8})]
)
def test_the_accelerator_can_be_copied_in_the_middle_of_a_run(config):
    def after_step(index):
        assert copy.deepcopy(accelerator).config == accelerator.config

    def run(after_step):
        loader = DataLoader(samples(), 4)
        model, optimizer, loader = accelerator.prepare(net := wide(), *sgd(net), loader)
        for index, batch in enumerate(loader):
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            after_step(index)
        assert not [name for name in modules_named_by(model) if "lightning_rtx" in name]
        return net

    with accelerator_for(config) as accelerator:
        found = run(after_step)
        # As in stock, not during a pass over a loader.
        assert pickle.loads(pickle.dumps(accelerator)).plan == accelerator.plan
    with accelerator_for(config) as accelerator:
        assert_close(found, run(lambda index: None), 0)


@pytest.mark.parametrize(
    "config", [FEEDBACK, exact(amp={"enable": True, "level": "o2", "init_loss_scaling": 8})]
)
def test_a_second_run_on_one_accelerator_is_like_a_first_and_frees_it(config):
    with accelerator_for(config) as accelerator:
        first = train(accelerator, wide())
        expected, weight = copy.deepcopy(first.state_dict()), weakref.ref(first[0].weight)
        del first
        accelerator.free_memory()
        assert_close(train(accelerator, wide()), expected, 0)
        gc.collect()
        assert weight() is None


def test_static_graph_with_accumulation_is_refused_on_every_route():
    handlers = [DistributedDataParallelKwargs(static_graph=True)]
    with accelerator_for(exact(), kwargs_handlers=handlers) as accelerator:
        model = accelerator.prepare(network())
        with pytest.raises(rtx.ConfigError, match="static_graph"), accelerator.no_sync(model):
            model(torch.ones(8))
