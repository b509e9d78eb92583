import json
import math
import warnings

import lightning as L
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lightning_rtx as rtx
from lightning_rtx._config import ElasticityConfig
from lightning_rtx._data.planner import Planner
from lightning_rtx._data.sampler import ElasticSampler
from tests.compare import cases

BLOCK = {
    "enabled": True,
    "max_train_batch_size": 10000,
    "micro_batch_sizes": [8, 12, 16, 17],
    "min_gpus": 32,
    "max_gpus": 1500,
    "version": 0.1,
}
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def planner(**fields):
    return Planner.of(ElasticityConfig(**fields))


def test_version_0_1_gives_deepspeeds_answers():
    for case in cases("elastic_v01"):
        config = {"elasticity": case["config"]}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert rtx.compute_elastic_config(config) == (case["batch"], case["valid_world_sizes"])
            assert len(caught) == case["over_cap"]
            for size, micro in case["micro_batch"].items():
                assert rtx.compute_elastic_config(config, "0.18.9", int(size))[2] == micro
            for size in case["rejected_world_sizes"]:
                with pytest.raises(rtx.ElasticityIncompatibleWorldSize):
                    rtx.compute_elastic_config(config, world_size=size)


@pytest.mark.filterwarnings("ignore:Elasticity version")
def test_version_0_2_gives_deepspeeds_answers(monkeypatch):
    for case in cases("elastic_v02"):
        config, expected = (
            {"elasticity": case["config"]},
            (case["batch"], case["valid_world_sizes"]),
        )
        found = rtx.compute_elastic_config(config, None, case["world_size"], True)
        assert found == (*expected, case["micro_batch"])
        monkeypatch.setenv("WORLD_SIZE", str(case["world_size"]))
        assert rtx.compute_elastic_config(config) == expected


def test_our_search_reaches_the_best_count_within_the_cap():
    for case in cases("elastic_v01"):
        fields = case["config"] | {"version": None}
        if not case["best_count"]:
            with pytest.raises(rtx.ElasticityConfigError, match="No world size"):
                planner(**fields)
            continue
        ours = planner(**fields)
        assert len(ours.valid_sizes()) == case["best_count"]
        assert ours.batch <= case["config"]["max_train_batch_size"]


@seeded
@given(
    st.integers(12, 300),
    st.lists(st.integers(1, 12), min_size=1, max_size=3),
    st.integers(1, 20),
    st.integers(0, 200),
    st.integers(1, 3),
    st.booleans(),
)
def test_our_search_is_brute_force(cap, micros, least, more, node, larger):
    def fitting(batch):
        sizes = [size for size in range(least, least + more + 1) if size % node == 0]
        return [size for size in sizes if any(batch % (size * micro) == 0 for micro in micros)]

    best = max(range(1, cap + 1), key=lambda b: (len(fitting(b)), b if larger else -b))
    fields = {
        "max_train_batch_size": cap,
        "micro_batch_sizes": micros,
        "min_gpus": least,
        "max_gpus": least + more,
        "num_gpus_per_node": node,
        "prefer_larger_batch": larger,
    }
    if fitting(best):
        assert (planner(**fields).batch, planner(**fields).valid_sizes()) == (best, fitting(best))
    else:
        with pytest.raises(rtx.ElasticityConfigError, match="No world size"):
            planner(**fields)


@pytest.mark.parametrize("version", [0.1, None])
def test_the_documented_example(version):
    config = {"elasticity": BLOCK | {"version": version}}
    batch, sizes, micro = rtx.compute_elastic_config(config, world_size=64)
    assert (batch, len(sizes), micro) == (9792, 23, 17)
    with pytest.raises(rtx.ElasticityIncompatibleWorldSize, match="over 128 ranks"):
        rtx.compute_elastic_config(config, world_size=128)


def test_a_cap_of_ten_million_is_planned_and_a_larger_one_refused():
    ours = planner(max_train_batch_size=10**7, micro_batch_sizes=[1], max_gpus=10**7)
    assert (ours.batch, len(ours.valid_sizes())) == (8_648_640, 448)  # highly composite
    with pytest.raises(rtx.ElasticityConfigError, match="20000000"):
        planner(max_train_batch_size=10**12, micro_batch_sizes=[1])


def without(key):
    return {name: value for name, value in BLOCK.items() if name != key}


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"elasticity": None},
        *({"elasticity": without(key)} for key in BLOCK if not key.endswith("gpus")),
        *(
            {"elasticity": BLOCK | {"micro_batch_sizes": sizes}}
            for sizes in (5, [1, -1], [2, 0.5], ["a", None], [], [True], [20000])
        ),
        *(
            {"elasticity": BLOCK | change}
            for change in (
                {"enabled": False},
                {"version": 0.3},
                {"min_gpus": 0},
                {"max_gpus": 31},
                {"min_time": -1},
                {"model_parallel_size": 2},
                {"global_batch_size": 64},
            )
        ),
        {"elasticity": BLOCK, "train_batch_size": 4},
        {"elasticity": BLOCK, "train_micro_batch_size_per_gpu": 4},
        {"elasticity": BLOCK, "gradient_accumulation_steps": 1},
    ],
)
def test_a_bad_config_is_refused(config):
    with pytest.raises(rtx.ElasticityConfigError) as caught:
        rtx.compute_elastic_config(config)
    assert isinstance(caught.value, ValueError)


def test_batch_settings_can_be_ignored_and_an_old_target_is_refused():
    config = {"elasticity": BLOCK | {"ignore_non_elastic_batch_info": True}, "train_batch_size": 4}
    for target in ("0.3.8", "0.10.0", "1.0", "0.16.4+abc"):
        assert rtx.compute_elastic_config(config, target)[0] == 9792
    for target in ("0.3.7", "0.2", "latest"):
        with pytest.raises(rtx.ElasticityError, match="target_deepspeed_version"):
            rtx.compute_elastic_config(config, target)


@pytest.mark.parametrize("wrap", [lambda block: block, lambda block: {"elasticity": block}])
def test_a_scheduler_must_have_planned_with_the_same_block(monkeypatch, wrap):
    monkeypatch.setenv("DEEPSPEED_ELASTICITY_CONFIG", json.dumps(wrap(BLOCK | {"min_gpus": 1})))
    assert rtx.compute_elastic_config({"elasticity": BLOCK})[0] == 9792
    for change in ({"max_train_batch_size": 5}, {"micro_batch_sizes": [8]}, {"version": 0.2}):
        monkeypatch.setenv("DEEPSPEED_ELASTICITY_CONFIG", json.dumps(wrap(BLOCK | change)))
        with pytest.raises(rtx.ElasticityConfigError, match=f"{next(iter(change))}.*scheduler"):
            rtx.compute_elastic_config({"elasticity": BLOCK})


def test_a_misfit_says_what_would_fit():
    with pytest.raises(rtx.ElasticityIncompatibleWorldSize) as caught:
        planner(global_batch_size=100, max_gpus=20).plan(3)
    assert str(caught.value) == (
        "Global batch 100 cannot be split over 3 ranks. It fits 1, 2, 4, 5, 10 or 20 ranks; on 3, "
        "the nearest batches are 99 and 102. Or set allow_uneven=True."
    )


@seeded
@given(
    length=st.integers(1, 200),
    batch=st.integers(1, 50),
    size=st.integers(1, 8),
    most=st.integers(1, 20),
    listed=st.booleans(),
    drop_last=st.booleans(),
)
def test_every_step_holds_its_items_once_on_any_world_size(
    length, batch, size, most, listed, drop_last
):
    size = min(size, batch)
    micros = [most, math.ceil(most / 2)] if listed else None
    ours = planner(global_batch_size=batch, allow_uneven=True, micro_batch_sizes=micros)
    plan = ours.plan(size, most=most)
    assert plan.micro_batch_size <= most

    def sampler(rank, ranks, micro):
        return ElasticSampler(length, batch, micro, rank, ranks, True, drop_last, seed=5, epoch=2)

    expected = [sorted(step) for step in sampler(0, 1, batch)]
    kept = length - length % batch * drop_last
    assert len({item for step in expected for item in step}) == kept
    steps = [[] for _ in expected]
    for rank in range(size):
        mine = sampler(rank, size, plan.micro_batch_size)
        assert mine.accumulation == plan.accumulation_steps
        assert len(list(mine)) == len(mine) == len(sampler(0, size, plan.micro_batch_size))
        for index, items in enumerate(mine):
            assert 1 <= len(items) <= plan.micro_batch_size
            steps[index // plan.accumulation_steps] += items[: len(mine.span(index))]
    assert [sorted(step) for step in steps] == expected


@pytest.mark.parametrize(
    ("batch", "size", "most", "text"),
    [
        (254, 2, 32, "2 x up to 32 x 4"),
        (1000, 8, 24, "8 x up to 21 x 6"),
        (240, 2, 32, "2 x 30 x 4"),
        (240, 2, None, "2 x 120 x 1"),
    ],
)
def test_an_awkward_share_does_not_collapse_the_micro_batch(batch, size, most, text):
    assert f" as {text} " in str(planner(global_batch_size=batch).plan(size, most=most))


shares = given(
    share=st.integers(1, 130),
    size=st.integers(1, 8),
    most=st.integers(1, 40),
    per_item=st.sampled_from([1, 1, 3]),
)


@seeded
@shares
def test_a_share_runs_in_the_fewest_micro_batches_that_fit(share, size, most, per_item):
    """`share` and `most` count items."""
    ours = planner(global_batch_size=share * size * per_item, samples_per_item=per_item)
    plan = ours.plan(size, most=most * per_item + per_item - 1)
    micro, rest = divmod(plan.micro_batch_size, per_item)
    assert not rest
    assert plan.accumulation_steps == next(n for n in range(1, share + 1) if n * most >= share)
    sizes = [
        len(items)
        for rank in range(size)
        for items in ElasticSampler(share * size, share * size, micro, rank, size, False, False, 0)
    ]
    assert (len(sizes), sum(sizes)) == (size * plan.accumulation_steps, share * size)
    assert micro - 1 <= min(sizes) <= max(sizes) == micro <= most
    is_even = share % plan.accumulation_steps == 0
    assert (min(sizes) == micro) == ("up to" not in str(plan)) == is_even


@seeded
@shares
def test_equal_micro_batches_are_the_largest_that_divide_the_share(share, size, most, per_item):
    ours = planner(global_batch_size=share * size * per_item, samples_per_item=per_item)
    plan = ours.plan(size, most=most * per_item, equal=True)
    micro = max(each for each in range(1, most + 1) if share % each == 0)
    assert (plan.micro_batch_size, plan.accumulation_steps) == (micro * per_item, share // micro)


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.sizes = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.sizes.append(len(batch))
        return (self.weight * batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("strategy", "sizes"), [("rtx", [3, 2, 2]), ("ddp", [1] * 7)])
def test_micro_batches_differ_only_where_they_can_be_weighed(strategy, sizes):
    module, data = Module(), torch.arange(14.0) ** 2
    L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        callbacks=rtx.ElasticityCallback(global_batch_size=14),
        max_epochs=1,
        barebones=True,
    ).fit(module, torch.utils.data.DataLoader(data, 3))
    assert module.sizes == sizes
    assert module.weight.item() == pytest.approx(-data.mean().item())
