"""Loaders that are read, built and resumed in the user's own ways, under elasticity."""

import warnings

import pytest
import torch
from accelerate import DataLoaderConfiguration
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, Dataset

import lightning_rtx as rtx
from tests.compare import gathered
from tests.drop_in.scripts import GLOBAL_BATCH, loss_of, network, samples, sgd
from tests.drop_in.test_gradients import ELASTIC, Automatic
from tests.harness import accelerator_for, assert_close, exact, fabric_for, make_trainer
from tests.harness.job import shared_folder

pytestmark = pytest.mark.ranks(2)


def in_fabric(body, loader):
    is_plain = loader.batch_size is not None
    with fabric_for(rtx.fabric.RTXStrategy(ELASTIC)) as fabric:
        model, optimizer = fabric.setup(net := network(), *sgd(net))
        body(
            model,
            optimizer,
            fabric.setup_dataloaders(loader, use_distributed_sampler=is_plain),
            fabric.backward,
        )
    return net


def in_accelerate(body, loader):
    how = DataLoaderConfiguration(even_batches=loader.batch_size is not None)
    with accelerator_for(ELASTIC, dataloader_config=how) as accelerator:
        body(*accelerator.prepare(net := network(), *sgd(net), loader), accelerator.backward)
    return net


own_loops = pytest.mark.parametrize("run", [in_fabric, in_accelerate])


def training(before_epoch=lambda loader: None, after_step=lambda loader, index: None):
    def body(model, optimizer, loader, backward):
        for _ in range(2):
            before_epoch(loader)
            for index, batch in enumerate(loader):
                backward(loss_of(model, batch))
                optimizer.step()
                optimizer.zero_grad()
                after_step(loader, index)

    return body


@own_loops
def test_passes_that_train_nothing_leave_the_run_as_it_was(run):
    def read_all(loader, index=2):
        assert index != 2 or sum(len(batch[0]) for batch in loader) == 24

    def preview(loader, index=None):
        next(iter(loader))

    loader = DataLoader(samples(), 4, shuffle=True)
    expected = run(training(), loader)
    for body in (training(read_all), training(preview), training(preview, read_all)):
        assert_close(run(body, loader), expected, 0)
    assert_close(run(training(after_step=preview), loader), expected, 0)


def test_a_pass_for_statistics_after_a_resume_does_not_end_the_epoch():
    def steps_after(path, stop=None):
        with accelerator_for(ELASTIC) as accelerator:
            loader = DataLoader(samples(), 4, shuffle=True)
            model, optimizer, loader = accelerator.prepare(net := network(), *sgd(net), loader)
            if stop is None:
                accelerator.load_state(path)
                with pytest.warns(UserWarning, match="trained on nothing"):
                    list(loader)
            for steps, batch in enumerate(loader, 1):
                accelerator.backward(loss_of(model, batch))
                optimizer.step()
                if steps == stop:
                    accelerator.save_state(path)
                    break
            return steps

    assert (
        steps_after(folder := shared_folder(), stop=2) + steps_after(folder) == 48 // GLOBAL_BATCH
    )


class Buckets:
    """A batch sampler whose sizes follow the samples' lengths."""

    def __init__(self, sizes):
        self.sizes = sizes

    def __len__(self):
        return len(self.sizes)

    def __iter__(self):
        return (list(range(size)) for size in self.sizes)


class LateBuckets(Buckets):
    """It cannot be copied, so its sizes show only as its batches come."""

    def __deepcopy__(self, memo):
        raise TypeError


def in_trainer(body, loader):
    fitter = make_trainer(strategy=rtx.RTXStrategy(ELASTIC))
    fitter.fit(Automatic(counts=False), loader)


@pytest.mark.parametrize("run", [in_trainer, in_fabric, in_accelerate])
def test_batches_of_varying_sizes_never_pass_for_the_global_batch(run):
    sizes = [4, 4, 2, 2, 8, 8, 4, 4, 4, 4]
    with pytest.raises(rtx.ElasticityConfigError, match="from 2 to 8 items"):
        run(training(), DataLoader(samples(), batch_sampler=Buckets(sizes)))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        run(training(), DataLoader(samples(), batch_sampler=LateBuckets(sizes)))
    assert any("global batch is not being held" in str(each.message) for each in said)


class Numbers(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return index


def test_data_seed_sets_the_order():
    def order(data_seed):
        arguments = {"dataloader_config": DataLoaderConfiguration(data_seed=data_seed)}
        with accelerator_for(ELASTIC, **arguments) as accelerator:
            loader = accelerator.prepare(DataLoader(Numbers(), 4, shuffle=True))
            return torch.cat(gathered(next(iter(loader)))).tolist()

    for seed in (5, 6):
        expected = torch.randperm(48, generator=torch.Generator().manual_seed(seed))
        assert order(seed) == expected[:GLOBAL_BATCH].tolist()


def fabric_run(load, steps):
    """Gives the scale after `load`, and how many steps the epoch then has, up to `steps`."""
    config = ELASTIC | {"amp": {"enable": True, "init_loss_scaling": 64, "incr_every_n_steps": 1}}
    with fabric_for(rtx.fabric.RTXStrategy(config)) as fabric:
        model, optimizer = load(fabric, net := network(), *sgd(net))
        scale = fabric.strategy.precision.scaler.get_scale()
        for done, batch in enumerate(fabric.setup_dataloaders(DataLoader(samples(), 4)), 1):
            fabric.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            if done == steps:
                break
        path = shared_folder() / "saved.ckpt"
        fabric.save(path, {"model": model, "optimizer": optimizer.state_dict()})
    return (scale, done), path


def test_fabric_resumes_only_where_the_script_loads_the_optimizer_too():
    _, path = fabric_run(lambda fabric, *parts: fabric.setup(*parts), 2)

    def loading(*names, before_setup=False):
        def load(fabric, net, optimizer):
            prepared = None if before_setup else fabric.setup(net, optimizer)
            saved = fabric.load(path)
            for name in names:
                {"model": net, "optimizer": optimizer}[name].load_state_dict(saved[name])
            return prepared or fabric.setup(net, optimizer)

        return fabric_run(load, None)[0]

    for before_setup in (False, True):
        assert loading("model", before_setup=before_setup) == (64, 6)
        assert loading("model", "optimizer", before_setup=before_setup) == (256, 4)


@pytest.mark.parametrize("in_config", [True, False])
def test_the_learning_rate_finder_leaves_no_trace(in_config):
    def fit(searches):
        callbacks = [] if in_config else [rtx.ElasticityCallback(global_batch_size=GLOBAL_BATCH)]
        strategy = rtx.RTXStrategy(ELASTIC if in_config else exact())
        fitter = make_trainer(
            strategy=strategy, callbacks=callbacks, default_root_dir=shared_folder()
        )
        module, loader = Automatic(counts=False), DataLoader(samples(), 2, shuffle=True)
        if searches:
            Tuner(fitter).lr_find(module, loader, max_lr=0.01, num_training=8, update_attr=False)
        fitter.fit(module, loader)
        assert fitter.global_step == 6
        return module.net

    assert_close(fit(searches=True), fit(searches=False))
