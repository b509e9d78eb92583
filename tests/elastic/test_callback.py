import random
import warnings

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Subset,
    default_collate,
)

import lightning_rtx as rtx
from tests.compare import gathered
from tests.elastic.kit import BATCH, DATA, LENGTH, VALIDATION, Noting, shuffled, train, trained_on
from tests.trainer.kit import EXACT, assert_close, make_trainer


def steps_seen(module):
    ranks = gathered(dict(module.seen))
    return [set().union(*(seen[step] for seen in ranks)) for step in sorted(ranks[0])]


@pytest.mark.ranks(1, 2, 3, 4)
def test_any_world_size_sees_the_same_steps_and_ends_with_the_same_weights(world_size, device):
    module, trainer, plan = train(device)
    micro, accumulation = {1: (4, 3), 2: (3, 2), 3: (4, 1), 4: (3, 1)}[world_size]
    assert plan == rtx.BatchPlan(BATCH, micro, accumulation, world_size, [1, 2, 3, 4, 6, 12])
    assert trainer.accumulate_grad_batches == accumulation
    assert steps_seen(module) == shuffled(range(3))
    assert_close(module, trained_on(shuffled(range(3))))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("micros", [None, [2]])
def test_uneven_shares_give_the_right_gradient(device, micros):
    fields = {"global_batch_size": 16, "micro_batch_sizes": micros}
    with pytest.raises(rtx.ElasticityIncompatibleWorldSize, match="16 cannot be split over 3"):
        train(device, module := Noting(), fields=fields)
    assert not module.seen
    module, _, _ = train(device, fields=fields | {"allow_uneven": True})
    assert_close(module, trained_on(shuffled(range(3), 16)))


@pytest.mark.ranks(2)
def test_the_loader_keeps_its_kind_its_order_and_its_settings():
    class Mine(DataLoader):
        def __init__(self):
            super().__init__(DATA, 6, drop_last=True, collate_fn=collate)

    def collate(items):
        sizes.append(len(items))
        return default_collate(items)

    sizes, loader = [], Mine()
    module, trainer, _ = train(loader=loader, fields={"micro_batch_sizes": [2, 5]}, max_epochs=1)
    assert steps_seen(module) == [set(range(first, first + BATCH)) for first in (0, 12, 24)]
    assert sizes[-9:] == [2] * 9
    assert type(trainer.train_dataloader) is Mine
    assert (loader.batch_size, len(loader)) == (6, 6)


@pytest.mark.ranks(2)
def test_the_config_installs_the_callback_and_a_second_fit_goes_on():
    config = {**EXACT, "elasticity": {"enabled": True, "global_batch_size": BATCH}}
    module, trainer = (
        Noting(),
        make_trainer(strategy=rtx.RTXStrategy(config), limit_train_batches=3),
    )
    for trainer.fit_loop.max_epochs in (1, 2):
        trainer.fit(module, DataLoader(DATA, 2, shuffle=True))
    assert steps_seen(module) == shuffled([0])[:3] + shuffled([1])[:3]
    assert sum(isinstance(item, rtx.ElasticityCallback) for item in trainer.callbacks) == 1


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [4, 8]),
        ({"val_check_interval": 2}, [2, 4, 6, 8]),
        ({"val_check_interval": 0.75}, [3, 7]),
        ({"val_check_interval": 3, "check_val_every_n_epoch": None}, [3, 6]),
        ({"limit_train_batches": 0.5}, [2, 4]),
    ],
)
def test_intervals_and_limits_count_steps(settings, expected):
    module, _, _ = train(max_epochs=2, fit={"val_dataloaders": VALIDATION}, **settings)
    assert module.validated == expected


@pytest.mark.ranks(2)
def test_a_hand_set_accumulation_is_refused_unless_ignored():
    merging = rtx.RTXStrategy({"gradient_merge": {"enable": True, "k_steps": 5}})
    for settings in [{"accumulate_grad_batches": 5}, {"strategy": merging}]:
        with pytest.raises(rtx.ElasticityConfigError, match="accumulate_grad_batches=5"):
            train(**settings)
    with pytest.raises(rtx.ElasticityConfigError, match="GradientAccumulationScheduler"):
        train(callbacks=[GradientAccumulationScheduler({1: 2})])
    module, _, _ = train(fields={"ignore_non_elastic_batch_info": True}, accumulate_grad_batches=5)
    assert_close(module, trained_on(shuffled(range(3))))


@pytest.mark.ranks(2)
def test_what_cannot_hold_the_batch_is_refused_on_every_rank(rank):
    manual = Noting()
    manual.automatic_optimization = False
    for message, settings in [
        ("manual optimisation", {"module": manual}),
        ("static_graph", {"strategy": rtx.RTXStrategy(static_graph=True)}),
        ("2 training loaders", {"loader": [DataLoader(DATA, 3), DataLoader(DATA, 3)]}),
        (
            "length: 37 on rank 0; 30 on rank 1",
            {"loader": DataLoader(Subset(DATA, range(37 - 7 * rank)), 3)},
        ),
        ("global_batch_size: ", {"fields": {"global_batch_size": 12 + rank}}),
        ("make no step", {"loader": DataLoader(Subset(DATA, range(7)), 3, drop_last=True)}),
    ]:
        with pytest.raises(rtx.ConfigError, match=message):
            train(**settings)


READY_MADE = [DATA[first : first + 3] for first in range(0, 36, 3)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("batch_size", [1, None])
def test_ready_made_batches_need_samples_per_item(batch_size):
    def only(items):
        assert batch_size is None or len(items) == 1
        return items[0] if batch_size else items

    loader = DataLoader(READY_MADE, batch_size, collate_fn=only)
    for fields in [{}, {"micro_batch_sizes": [3]}, {"samples_per_item": 2}]:
        with pytest.raises(
            rtx.ElasticityConfigError, match=r"samples_per_item|cannot be re-batched"
        ):
            train(loader=loader, fields=fields)
    module, _, plan = train(loader=loader, fields={"samples_per_item": 3}, max_epochs=1)
    assert (plan.micro_batch_size, plan.accumulation_steps) == (3, 2)
    assert_close(module, trained_on([range(first, first + BATCH) for first in (0, 12, 24)]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("own", [1, 2, 6])
def test_a_collate_function_that_drops_items_is_refused(own):
    loader = DataLoader(DATA, own, collate_fn=lambda items: default_collate(items[: 1 + own % 6]))
    with pytest.raises(rtx.ElasticityConfigError, match="drops items"):
        train(loader=loader, fields={"micro_batch_sizes": [6]})


class Stream(IterableDataset):
    def __iter__(self):
        return iter(Subset(DATA, range(torch.distributed.get_rank(), 36, 2)))


class Restless:
    """Its order depends on how often it has been read."""

    def __init__(self):
        self.random = random.Random(0)

    def __len__(self):
        return 36

    def __iter__(self):
        return iter(self.random.sample(range(LENGTH), 36))


@pytest.mark.ranks(2)
def test_a_loader_that_cannot_be_rebatched_is_validated_and_its_owner_told(rank):
    for make, settings in [
        (lambda size: DataLoader(Stream(), size), {}),
        (lambda size: DataLoader(DATA, size, sampler=Restless()), {}),
        (
            lambda size: DataLoader(Subset(DATA, range(rank, 36, 2)), size),
            {"use_distributed_sampler": False},
        ),
    ]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            _, trainer, plan = train(loader=make(2), max_epochs=1, max_steps=9, **settings)
        assert (plan.micro_batch_size, plan.accumulation_steps, trainer.global_step) == (2, 3, 3)
        assert sum("cannot be re-batched" in str(w.message) for w in caught) == (rank == 0)
        with pytest.raises(rtx.ElasticityIncompatibleWorldSize, match="loader's batches of 4"):
            train(loader=make(4), **settings)
    with pytest.raises(rtx.ElasticityConfigError, match="first batch holds 6"):
        train(loader=(batch for batch in READY_MADE), max_steps=2)


@pytest.mark.ranks(2)
def test_under_stock_ddp_the_batch_is_held_with_a_warning(rank):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module, trainer, _ = train(strategy=DDPStrategy(), max_steps=3)
    assert (trainer.accumulate_grad_batches, steps_seen(module)) == (2, shuffled([0])[:3])
    assert sum("DDPStrategy cannot weigh" in str(w.message) for w in caught) == (rank == 0)
    with pytest.raises(rtx.ElasticityConfigError, match="allow_uneven cannot be used"):
        train(strategy=DDPStrategy(), fields={"global_batch_size": 13, "allow_uneven": True})


def test_the_callback_checks_its_fields():
    with pytest.raises(rtx.ElasticityConfigError, match=r"mean 'elasticity\.global_batch_size'"):
        rtx.ElasticityCallback(global_batch=4)
    assert isinstance(rtx.ElasticityCallback(global_batch_size=4), L.Callback)
