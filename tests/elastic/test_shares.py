"""`elasticity.shares`: who computes which samples changes, and the gradient does not."""

import logging
import random
import warnings
from unittest import mock

import lightning as L
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from lightning_rtx._comm import Stopwatch
from lightning_rtx._data.balance import Balancer
from lightning_rtx._data.sampler import UnevenSampler
from lightning_rtx._data.shares import Limits, apportion
from tests.compare import assert_same_on_all_ranks, gathered, noise
from tests.elastic.cards import Card, compute_for, elastic, mine, on_card, simulated_time
from tests.front_ends.test_scenarios import through
from tests.harness import accelerator_for, assert_close, loops, make_trainer, one_process
from tests.pools import on_ranks

every_front_end = through(loops.trainer, loops.fabric, loops.accelerate, loops.transformers)


@given(st.integers(1, 60), st.lists(st.floats(0.01, 100), min_size=2, max_size=2))
def test_no_other_division_ends_sooner(total, speeds):
    def taken(parts):
        return max(part / speed for part, speed in zip(parts, speeds, strict=True))

    best = min(taken((first, total - first)) for first in range(total + 1))
    assert sum(found := apportion(total, speeds)) == total
    assert taken(found) == pytest.approx(best)


@given(st.data())
def test_the_ranks_cover_each_step_once_within_their_limits(data):
    size = data.draw(st.integers(1, 4))
    batch, length = data.draw(st.integers(size, 40)), data.draw(st.integers(1, 130))
    weights = st.lists(st.floats(0.05, 20), min_size=size, max_size=size)
    sizes = tuple(data.draw(st.lists(st.integers(1, 12), min_size=size, max_size=size)))
    can_grow, may_differ = data.draw(st.sampled_from([(False, False), (True, False), (True, True)]))
    limits, shares = Limits(sizes, can_grow, may_differ), data.draw(st.none() | weights)
    ranks = [
        UnevenSampler(
            length, batch, 0, r, size, False, False, 0, limits=limits, given=shares, ahead=1
        )
        for r in range(size)
    ]
    speeds, since = data.draw(weights), data.draw(st.integers(0, 3))
    for each in () if shares else ranks:
        each.change_shares(since, limits.fastest(each.latest, speeds, each.fewest))
    for step in range(ranks[0].steps):
        spans = [list(map(each.span, each.window(step))) for each in ranks]
        covered = sorted(place for its in spans for span in its for place in span)
        assert covered == list(range(step * batch, min(length, (step + 1) * batch)))
        assert all(
            len(span) <= most for its, most in zip(spans, sizes, strict=True) for span in its
        )
        assert may_differ or len(set(map(len, spans))) == 1
        for each in ranks if may_differ or shares else ():
            groups = list(map(each.indices_of, each.batches_of(step)))
            assert all(groups)
            assert [i for group in groups for i in group] == list(each.window(step))


def simulated(seconds, steps, size=2, batch=64, noise=0.0, seed=0):
    """The shares at each step, where `seconds(step, rank, items)` is a rank's true time."""
    limits, draw = Limits((batch,) * size, True, True), random.Random(seed)
    now, _ = limits.first(batch, None)
    balancer, history = Balancer(now), []
    for step in range(steps):
        history.append(now.items)
        taken = [seconds(step, rank, items) for rank, items in enumerate(now.items)]
        taken = [
            t * draw.lognormvariate(0, noise) * (9 if draw.random() < 0.01 else 1) for t in taken
        ]
        balancer.speeds.add_step([items / t for items, t in zip(now.items, taken, strict=True)])
        now = balancer.better(now, lambda s, now=now: limits.fastest(now, s, 1)) or now
    return history


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.4])
@pytest.mark.parametrize("size", [2, 8])
def test_equal_cards_with_noisy_times_keep_even_shares(size, noise):
    for seed in range(5):
        history = simulated(lambda _, __, items: items, 1000, size, 256, noise, seed)
        assert set(history) == {(256 // size,) * size}


def test_the_shares_settle_and_follow_a_card_that_throttles():
    def seconds(step, rank, items):
        return items * (1, 3 if step < 100 else 1.5 if step < 200 else 1)[rank]

    for seed in range(10):
        first = [items for items, _ in simulated(seconds, 300, noise=0.03, seed=seed)]
        assert all(47 <= items <= 49 for items in first[12:100])
        assert all(37 <= items <= 40 for items in first[120:200])
        assert set(first[230:]) == {32}


def test_the_shares_do_not_swing_where_one_more_item_costs_a_micro_batch():
    history = simulated(lambda _, rank, items: items * (1 + rank / 4) + 9 * (items > 33), 1000)
    assert sum(map(tuple.__ne__, history, history[1:])) < 16


def test_a_card_is_timed_by_events_that_are_read_only_once_it_has_passed_them():
    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def query(self):
            return self.at <= Cuda.reached

        def elapsed_time(self, end):
            assert end.query(), "the host would wait"
            return 1000 * (end.at - self.at)

    class Cuda:
        queued = reached = 0

        def current_stream(self, _):
            return self

        def record_event(self, event):
            event.at = Cuda.queued
            return event

    Cuda.Event = Event
    stopwatch = Stopwatch(torch.device("cuda"))
    stopwatch.is_on, speeds = True, []
    with mock.patch.object(torch, "cuda", Cuda()):
        for seconds in (2, 4, 8):
            stopwatch.start()
            Cuda.queued += seconds
            with stopwatch.paused():
                Cuda.queued += 100
            stopwatch.stop()
            speeds.append(stopwatch.read_speed(8))
            Cuda.reached = Cuda.queued
    assert speeds == [0, 4, 2]


@pytest.mark.ranks(2)
@every_front_end
@pytest.mark.parametrize("counts_tokens", [False, True])
@pytest.mark.parametrize("limits", [(9, 3), (4, 4), (2, 8), (1, 1)], ids=str)
def test_given_shares_follow_one_process(run, limits, counts_tokens, device):
    card, by_step = Card(), []
    job = on_card(card, 37, counts_tokens=counts_tokens, batch_size=mine(*limits), clip=0.05)
    job.watch = lambda *_: by_step.append(sum(card.sizes) - sum(by_step))
    found = run(job, elastic(12, shares=[3, 1]), device)
    assert max(card.sizes) <= mine(*limits)
    if limits[0] > 2 or run in (loops.trainer, loops.transformers):  # so no item is repeated
        assert by_step[1:3] == [mine(9, 3)] * 2
    assert_close(found.net, one_process(job, global_batch=12))
    assert_same_on_all_ranks(found.net.parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 2, 3])
@through(loops.trainer, loops.accelerate)
def test_given_shares_work_with_sharding(run, stage, device):
    job = on_card(Card(), 37, batch_size=2)
    config = elastic(12, shares=[3, 1], rest={"sharding": {"enable": True, "stage": stage}})
    assert_close(run(job, config, device).weights, one_process(job, global_batch=12))


@pytest.mark.ranks(3)
def test_a_batch_need_not_divide_by_the_world_size(device):
    job = on_card(card := Card(), 28, batch_size=8)
    found = loops.trainer(job, elastic(14, shares=[4, 2, 1]), device)
    assert card.sizes == [mine(8, 4, 2)] * 4
    assert_close(found.net, one_process(job, global_batch=14))


@pytest.mark.ranks(2)
@every_front_end
@pytest.mark.parametrize("limit", [16, 8, 4])
def test_auto_gives_the_slow_card_less(device, run, limit):
    card, shares = Card(mine(0.002, 0.012)), []
    job = on_card(card, 16 * 20 + 5, batch_size=limit, epochs=1)
    job.watch = lambda *_: shares.append(sum(card.sizes) - sum(shares))
    with simulated_time():
        found = run(job, elastic(16, shares="auto"), device)
    first = gathered(shares)[0]
    assert first[2] == 8
    assert first[19] >= 11
    assert max(card.sizes) <= limit
    card.seconds_per_sample = 0
    assert_close(found.net, one_process(job, global_batch=16), 1e-4)


@pytest.mark.ranks(2)
@every_front_end
def test_auto_does_not_count_the_wait_for_a_slow_card(run):
    """If it did, the cards would seem equal. Time is real here, so any step may be the first."""
    card, shares = Card(mine(0, 0.012)), []
    job = on_card(card, 16 * 80, batch_size=16, epochs=1)

    def watch(*_):
        shares.append(sum(card.sizes) - sum(shares))
        if shares[-1] < 8:
            card.seconds_per_sample = 0

    job.watch = watch
    run(job, elastic(16, shares="auto"))
    assert max(gathered(shares)[0]) > 8


class Recorder(L.LightningModule):
    def __init__(self, seconds=0.0, gathers=False):
        super().__init__()
        self.net, self.seconds, self.gathers = torch.nn.Linear(4, 1), seconds, gathers
        self.register_buffer("constant", torch.ones(1))
        self.steps, self.shares = {}, []

    def training_step(self, batch):
        inputs, names = batch
        self.steps.setdefault(self.global_step, []).extend(names.tolist())
        compute_for(self.seconds * len(inputs))
        if self.gathers:
            self.all_gather(inputs.sum())
        self.log("name", names.float().mean(), on_epoch=True, sync_dist=True)
        return self.net(inputs).square().mean()

    def on_train_epoch_end(self):
        self.shares.append(float(self.trainer.callback_metrics.get("rtx/share_rank0", 0.5)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def named(length, batch_size, **kwargs):
    return DataLoader([(noise(i, 4), i) for i in range(length)], batch_size, **kwargs)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize(("limit", "persists"), [(8, False), (1, True)])
def test_workers_that_fetch_ahead_see_each_sample_once_and_logs_stay_in_step(
    device, limit, persists
):
    module = Recorder(mine(0.002, 0.012))
    loader = named(160, limit, num_workers=2, prefetch_factor=3, persistent_workers=persists)
    trainer = make_trainer(
        device, strategy=rtx.RTXStrategy(elastic(16, shares="auto")), max_epochs=3
    )
    with simulated_time():
        trainer.fit(module, loader)
    first, second = gathered(module.steps)
    for step in range(30):
        assert sorted(first[step] + second[step]) == list(
            range(step % 10 * 16, step % 10 * 16 + 16)
        )
    assert module.shares[-1] == len(first[29]) / 16 > 0.7
    assert trainer.callback_metrics["name_epoch"] == pytest.approx(79.5)


@pytest.mark.ranks(2)
def test_a_step_that_gathers_keeps_equal_counts_or_is_refused(device):
    module = Recorder(mine(0.002, 0.012), gathers=True)
    trainer = make_trainer(device, strategy=rtx.RTXStrategy(elastic(16, shares="auto")))
    with simulated_time():
        trainer.fit(module, named(320, 2))
    assert len(gathered(module.steps)[0][19]) == 10
    with pytest.raises(rtx.ConfigError, match=r"run \(12, 4\) micro-batches.*gathers"):
        make_trainer(device, strategy=rtx.RTXStrategy(elastic(16, shares=[3, 1]))).fit(
            module, named(32, 1)
        )


@pytest.mark.ranks(2)
def test_a_hook_that_misses_micro_batches_is_named():
    class Counter(L.Callback):
        def on_train_batch_end(self, *_):
            pass

    trainer = make_trainer(strategy=rtx.RTXStrategy(elastic(8, shares=[3, 1])), callbacks=Counter())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(Recorder(), named(16, 1))
    said = [each for each in caught if "Counter.on_train_batch_end sees only" in str(each.message)]
    assert len(said) == mine(1, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("config", [elastic(16), {}], ids=["elastic", "plain"])
@pytest.mark.parametrize("is_slow", [True, False])
def test_a_steadily_slower_rank_is_named_once(config, is_slow, rank):
    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("lightning_rtx").addHandler(handler)
    job = on_card(Card(0.009 if rank and is_slow else 0.003), 16 * 24, batch_size=8, epochs=1)
    with simulated_time():
        loops.trainer(job, config)
    logging.getLogger("lightning_rtx").removeHandler(handler)
    assert len(said) == (is_slow and rank == 0)
    assert all("rank 1 is steadily slower" in each and "shares='auto'" in each for each in said)


@pytest.mark.ranks(2)
def test_gathering_in_a_loop_of_ones_own_takes_unequal_lengths(device):
    with accelerator_for(elastic(8, shares=[3, 1]), device) as accelerator:
        for _, names in accelerator.prepare(named(8, 6)):
            assert accelerator.gather(names).tolist() == list(range(8))
            assert accelerator.gather_for_metrics(names).tolist() == list(range(8))


@pytest.mark.ranks(2)
def test_error_feedback_carries_each_ranks_whole_residual(device):
    """With a constant gradient, the errors of all steps but the last must cancel."""
    weights, gradient = torch.nn.Linear(256, 256, bias=False), noise(0, 256, 256)
    ring = {"compression": "int4", "error_feedback": True}
    with accelerator_for(elastic(8, shares=[7, 1], rest={"ring": ring}), device) as accelerator:
        torch.nn.init.zeros_(weights.weight)
        optimizer = torch.optim.SGD(weights.parameters(), 1)
        model, optimizer, loader = accelerator.prepare(weights, optimizer, named(8 * 40, 8))
        for _ in loader:
            accelerator.backward(
                (model(torch.eye(256, device=device)).T * gradient.to(device)).sum()
            )
            optimizer.step()
            optimizer.zero_grad()
    assert (weights.weight.cpu() + 40 * gradient).norm() < 0.4 * gradient.norm()


def part(folder, slow, fields):
    card = Card(slow * mine(0.002, 0.012, 0))
    job = on_card(card, 12 * 20, batch_size=12, epochs=1, folder=folder, **fields)
    with simulated_time():
        found = loops.trainer(job, elastic(12, shares="auto"))
    return card.sizes, found.checkpoint, found.weights


def test_a_resume_on_other_cards_starts_even(tmp_path):
    sizes, path, _ = on_ranks(2, part, tmp_path / "a", 1, {"stop_after": 16})[0]
    later, _, weights = on_ranks(3, part, tmp_path / "b", 0, {"resume": path})[0]
    assert sizes[-1] > 8
    assert later == [4] * 4
    assert_close(weights, one_process(on_card(Card(), 240, epochs=1), global_batch=12), 1e-4)


@pytest.mark.parametrize("shares", [[1, 0], [2, -1], [], "fast", 3, [1, float("nan")], [True, 1]])
def test_a_share_must_be_positive(shares):
    with pytest.raises(
        rtx.ConfigError, match=r"elasticity\.shares=.*positive number for each rank"
    ):
        rtx.RTXConfig(elasticity={"shares": shares})


@pytest.mark.ranks(2)
@every_front_end
def test_a_list_of_the_wrong_length_is_refused(run, device):
    with pytest.raises(rtx.ConfigError, match=r"shares=\[3.0, 2.0, 1.0\] is not allowed on 2"):
        run(on_card(Card()), elastic(12, shares=[3, 2, 1]), device)


@pytest.mark.ranks(2)
@through(loops.trainer, loops.fabric, loops.accelerate)
def test_auto_refuses_a_stage_in_which_ranks_wait_at_each_block(run, device):
    config = elastic(12, shares="auto", rest={"sharding": {"enable": True, "stage": 3}})
    with pytest.raises(
        rtx.ConfigError, match=r"shares='auto' cannot be used with sharding.stage 3"
    ):
        run(on_card(Card()), config, device)


@pytest.mark.ranks(2)
def test_a_loader_that_cannot_be_rebatched_is_refused():
    loader = DataLoader(named(8, 2).dataset, batch_sampler=[[0, 1], [2, 3]])
    with pytest.raises(rtx.ConfigError, match=r"cannot be re-batched.*shares cannot be used"):
        make_trainer(strategy=rtx.RTXStrategy(elastic(4, shares=[3, 1]))).fit(Recorder(), loader)


@pytest.mark.ranks(2)
def test_an_earlier_pass_that_one_rank_collects_late_does_not_end_the_current_one(rank):
    with accelerator_for(elastic(8, shares=[3, 1])) as accelerator:
        next(earlier := iter(loader := accelerator.prepare(named(16, 6))))
        for _, names in loader:
            if rank == 0:
                earlier.close()
            assert accelerator.gradient_state.active_dataloader is loader
            assert len(accelerator.gather(names)) == 8
