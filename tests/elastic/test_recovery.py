"""`elasticity.recover_oom`: a step that runs out of memory ends as if it had not."""

import logging
import weakref
from collections import Counter, namedtuple
from dataclasses import dataclass
from functools import partial
from unittest import mock

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import lightning_rtx as rtx
from lightning_rtx._data import splitting
from lightning_rtx._data.size_limit import SizeLimit
from tests.compare import assert_same_on_all_ranks, bits, gathered, noise
from tests.elastic.cards import PLACES, SMALL_BUCKETS, Card, Deep, elastic, mine, on_card
from tests.elastic.test_shares import every_front_end
from tests.front_ends.test_scenarios import through
from tests.harness import accelerator_for, assert_close, loops, make_trainer, one_process

RECOVER = elastic(16, recover_oom=True)


def follows_one_process(run, card, config=RECOVER, device="cpu", tolerance=1e-5, **fields):
    job = on_card(card, **{"length": 53, "batch_size": 8} | fields)
    found = run(job, config, device)
    assert any(gathered(card.failures)), "nothing has run out of memory"
    assert_same_on_all_ranks(found.net.parameters())
    reference = on_card(Card(), **{"length": 53} | fields)
    assert_close(found.weights, one_process(reference, global_batch=16), tolerance)
    assert found.scaler.skipped_steps == 0
    return found


@pytest.mark.ranks(2)
@every_front_end
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("batch_size", "since_call"), [(8, 0), (8, 2), (4, 4), (4, 5)])
def test_one_rank_runs_out(run, place, batch_size, since_call, device):
    card = Card(
        capacity=mine(1000, 3), place=place, since_call=since_call + (run is loops.transformers)
    )
    follows_one_process(run, card, device=device, batch_size=batch_size, clip=0.05)
    assert card.failures == mine(0, 1 + (batch_size == 8))


@pytest.mark.ranks(2)
@every_front_end
@pytest.mark.parametrize("places", [("backward", "forward"), ("end of backward", "backward")])
def test_all_ranks_run_out_at_different_places_with_counted_tokens(run, places, device):
    card = Card(capacity=mine(1, 5), place=mine(*places), since_call=2)
    follows_one_process(run, card, device=device, counts_tokens=True)


@pytest.mark.ranks(2)
def test_a_part_of_two_samples_is_halved_after_one_of_one_sample(device):
    job = on_card(Card(capacity=1), 12, batch_size=3)
    found = loops.trainer(job, elastic(6, recover_oom=True), device)
    assert_close(found.net, one_process(on_card(Card(), 12), global_batch=6))


@pytest.mark.ranks(1)
@every_front_end
def test_one_card_recovers(run, device):
    follows_one_process(run, Card(capacity=3, place="backward", since_call=3), device=device)


VARIANTS = {
    "DDP's own all-reduce": {"rest": {"ring": {"enable": False}}},
    "no overlap": {"rest": {"ring": {"overlap": False}}},
    "stage 1": {"rest": {"sharding": {"enable": True, "stage": 1}}},
    "recompute": {"rest": {"recompute": {"enable": True, "checkpoints": ["*layers.*"]}}},
    "shares": {"shares": [1, 3]},
    "auto": {"shares": "auto"},
}


@pytest.mark.ranks(2)
@through(loops.trainer, loops.accelerate)
@pytest.mark.parametrize("place", ["forward", "backward", "end of backward"])
@pytest.mark.parametrize("name", [*VARIANTS, "unused parameters", "no bucket views"])
def test_recovery_goes_with_other_settings(run, name, place, device):
    config, fields = elastic(16, recover_oom=True, **VARIANTS.get(name, {})), {}
    if name == "unused parameters":
        fields = {"model": partial(Deep, has_unused=True)}
        fields["ddp"] = SMALL_BUCKETS | {"find_unused_parameters": True}
    elif name == "no bucket views":
        config["ring"]["bucket_mb"], fields["ddp"] = 0.005, {"gradient_as_bucket_view": False}
    card = Card(capacity=mine(1000, 3), place=place, since_call=1)
    follows_one_process(run, card, config, device, **fields)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("level", ["o1", "o2"])
def test_the_scale_and_the_counters_are_those_of_a_run_without_failures(level, place, device):
    amp = {"enable": True, "level": level, "init_loss_scaling": 64, "incr_every_n_steps": 2}
    config = elastic(16, recover_oom=True, rest={"amp": amp})
    found = follows_one_process(
        loops.trainer, Card(capacity=mine(1000, 4), place=place), config, device, tolerance=5e-3
    )
    assert found.scaler.get_scale() == 64 * 2**4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("place", PLACES)
def test_a_failure_leaves_no_trace_in_statistics_or_residuals(device, place):
    """The size is held, so that the step is run again just as it would have been."""

    class Once(Card):
        def enter(self, samples):
            self.capacity = 0 if self.calls == self.since_call else 1000
            super().enter(samples)

    def run(card):
        ring = {"compression": "int4", "error_feedback": True}
        job = on_card(card, 64, batch_size=4, model=partial(Deep, norm=nn.BatchNorm1d), epochs=1)
        with pytest.warns(UserWarning, match="BatchNorm"), mock.patch.object(SizeLimit, "fail"):
            found = loops.trainer(job, elastic(16, recover_oom=True, rest={"ring": ring}), device)
        return bits(found.net.state_dict().values())

    for call in (4, 5):
        card = Once(place=place, since_call=mine(-1, call))
        assert run(card) == run(Card())
        assert card.failures == mine(0, 1)


class Logged(L.LightningModule):
    def __init__(self, card):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.card, self.hooks, self.outputs = Deep(card), card, Counter(), []
        self.seen = torchmetrics.SumMetric()

    def training_step(self, batch):
        inputs = batch.pop("inputs").mul_(2)  # which a second try must not see
        self.card.enter(len(inputs))
        self.seen.update(len(inputs))
        each = self.net(inputs).square().mean((1, 2))
        self.log("loss", each.mean(), on_step=True, on_epoch=True, sync_dist=True)
        self.log_dict({"count": float(len(inputs))}, reduce_fx="sum", on_step=False, on_epoch=True)
        self.log("worst", each.max(), reduce_fx=torch.max, on_step=False, on_epoch=True)
        return {"loss": each.mean(), "each": each}

    def on_before_backward(self, loss):
        self.hooks["before backward"] += 1
        self.all_gather(loss.detach())

    def on_after_backward(self):
        self.hooks["after backward"] += 1

    def on_before_zero_grad(self, optimizer):
        self.hooks["zero"] += 1

    def on_before_optimizer_step(self, optimizer):
        self.outputs.append(torch.cat([p.grad.flatten() for p in self.parameters()]))

    def on_train_batch_end(self, outputs, batch, index):
        self.outputs += [outputs, self.trainer.callback_metrics["loss_step"]]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("since_call", [2, 3])
@pytest.mark.parametrize("place", ["forward", "backward"])
def test_logs_metrics_and_hooks_count_a_batch_once(device, place, since_call):
    def fit(card, config):
        trainer = make_trainer(device, strategy=rtx.RTXStrategy(config, **SMALL_BUCKETS))
        trainer.fit(module := Logged(card), DataLoader(on_card(card).dataset, 4))
        logged = {k: v for k, v in trainer.callback_metrics.items() if not k.startswith("rtx/")}
        return (
            logged,
            module.outputs,
            dict(module.hooks),
            module.seen.to(device).compute(),
            trainer.global_step,
        )

    card = Card(capacity=mine(1000, 1), place=place, since_call=since_call)
    torch.testing.assert_close(fit(card, RECOVER), fit(Card(), elastic(16)))
    assert card.failures == mine(0, 2)


def test_the_smaller_size_is_kept_and_a_larger_one_is_tried_ever_more_rarely():
    limit, tries = SizeLimit(), []
    for step in range(2000):
        while (size := max(map(len, limit.split(16)))) > 5:
            limit.fail(size)
            tries.append((step, size))
        limit.count_good_step()
    assert tries == [(0, 16), (0, 8), (200, 8), (600, 8), (1400, 8)]
    for _ in range(2 * limit.patience):
        limit.count_good_step()
    assert limit.split(16) == [range(16)]


@pytest.mark.ranks(2)
def test_it_says_once_what_changed_and_frees_the_activations(rank):
    said, alive, activations = [], [], []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())

    def model(card):
        def note(layer, inputs, output):
            alive.append(sum(each() is not None for each in activations))
            activations.append(weakref.ref(output.untyped_storage()))

        (net := Deep(card)).layers[0].register_forward_hook(note)
        return net

    logging.getLogger("lightning_rtx").addHandler(handler)
    card = Card(capacity=mine(1000, 2), place="backward", since_call=1)
    loops.trainer(on_card(card, batch_size=8, model=model), RECOVER)
    logging.getLogger("lightning_rtx").removeHandler(handler)
    assert len(said) == rank
    assert set(alive) == {0}
    assert all("micro-batch of 8 samples" in each and "at most 2" in each for each in said)


@pytest.mark.ranks(2)
@every_front_end
def test_at_one_sample_every_rank_raises(run, device):
    run_out_at_one_sample(run, 8, device)


@pytest.mark.ranks(2)
@every_front_end
def test_at_one_sample_before_the_steps_last_batch_the_others_name_the_rank(run):
    """Over NCCL the others would log the same and end."""
    run_out_at_one_sample(run, 4, "cpu")


def run_out_at_one_sample(run, batch_size, device):
    card = Card(
        capacity=mine(1000, 0), place="backward", since_call=2 + (run is loops.transformers)
    )
    kinds = torch.OutOfMemoryError if batch_size == 8 else (torch.OutOfMemoryError, rtx.RingError)
    with pytest.raises(
        kinds, match=r"Rank 1 .* one sample.*recompute, sharding or offload.*2.00 GiB"
    ):
        run(on_card(card, batch_size=batch_size), RECOVER, device)


Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Frozen:
    values: torch.Tensor


def test_a_batch_is_cut_wherever_it_has_an_entry_for_each_sample():
    def batch(rows):
        values = torch.arange(12).view(3, 4)[rows]
        return [
            {"a": Pair(values, values.numpy()), "none": None},
            list("xyz")[rows],
            Frozen(values),
            (),
        ]

    found = splitting.cut(batch(slice(3)), 3, range(1, 3), is_stacked=False)
    assert repr(found) == repr(batch(slice(1, 3)))


@pytest.mark.parametrize(
    "batch",
    [
        torch.zeros(5, 3),
        torch.zeros(3, 3),
        {"a": torch.zeros(3), "tokens": 17},
        {"a": torch.zeros(3), "total": torch.tensor(17)},
        [torch.zeros(3, 8)] * 3,
        object(),
    ],
)
def test_a_batch_that_could_be_read_in_another_way_is_not_cut(batch):
    with pytest.raises(splitting.CannotSplitError):
        splitting.cut(batch, 3, range(2), is_stacked=False)


def own_loop(device, card, config, loader, unpack=lambda batch: batch, *, models=1):
    torch.manual_seed(0)
    nets = [Deep(card), *(nn.Linear(32, 32) for _ in range(1, models))]
    optimizer = torch.optim.SGD([p for net in nets for p in net.parameters()], 0.5)
    with accelerator_for(config, device) as accelerator:
        optimizer, loader, *prepared = accelerator.prepare(optimizer, loader, *nets)

        def train(batch):
            card.enter(len(hidden := unpack(batch)))
            for model in prepared:
                hidden = model(hidden)
            accelerator.backward(loss := hidden.square().mean())
            return loss

        losses = []
        for batch in loader:
            with accelerator.accumulate(*prepared):
                losses.append(accelerator.retry_on_oom(train, batch))
                optimizer.step()
                optimizer.zero_grad()
    return losses, [net.state_dict() for net in nets]


class Stream(IterableDataset):
    def __iter__(self):
        return (noise(index, 20, 40) for index in range(48))


def packed(items):
    return torch.cat(items)[None]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("kind", ["packed", "packed by workers", "stream", "two models"])
def test_other_loaders_and_models_recover(device, kind, place):
    def run(card, config):
        if "packed" in kind:
            workers = {"num_workers": 1, "multiprocessing_context": "fork"} if "by" in kind else {}
            loader = DataLoader(list(Stream()), 4, collate_fn=packed, **workers)
            return own_loop(device, card, config, loader, lambda batch: batch.view(-1, 20, 40))
        loader = DataLoader(Stream() if kind == "stream" else list(Stream()), 4)
        return own_loop(device, card, config, loader, models=1 + (kind == "two models"))

    card = Card(capacity=mine(1000, 3), place=place, since_call=3)
    torch.testing.assert_close(run(card, RECOVER), run(Card(), elastic(16)))
    assert card.failures == mine(0, 1)


@pytest.mark.ranks(2)
def test_a_stream_that_cannot_be_cut_ends_all_ranks_with_the_cause(device):
    class Boxed(IterableDataset):
        def __iter__(self):
            return ({"inputs": noise(i, 8, 20, 40), "total": 8} for i in range(4))

    card = Card(capacity=mine(1000, 4), place="backward")
    config = elastic(16, recover_oom=True, samples_per_item=8)
    module = Logged(card)
    module.on_train_batch_end = lambda *_: None
    with pytest.raises(torch.OutOfMemoryError, match=r"Rank 1 .* neither be cut"):
        make_trainer(device, strategy=rtx.RTXStrategy(config)).fit(
            module, DataLoader(Boxed(), None)
        )


@pytest.mark.ranks(2)
def test_a_loop_that_does_not_retry_is_warned_and_one_that_steps_inside_is_refused():
    with accelerator_for(RECOVER) as accelerator:
        net, loader = nn.Linear(40, 1), DataLoader(list(Stream()), 8)
        model, optimizer, loader = accelerator.prepare(
            net, torch.optim.SGD(net.parameters()), loader
        )
        batch = next(batches := iter(loader))
        with pytest.warns(UserWarning, match=r"does not act.*accelerator\.retry_on_oom"):
            accelerator.backward(model(batch).mean())
        with pytest.raises(rtx.ConfigError, match="stepped inside retry_on_oom"):
            accelerator.retry_on_oom(lambda _: optimizer.step(), batch)
        batches.close()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("cause", ["manual optimisation", "gathers from", "sharding.stage 3"])
def test_what_cannot_be_run_again_is_refused(cause):
    class Module(Logged):
        def training_step(self, batch):
            self.all_gather(torch.ones(1))
            return super().training_step(batch)

    module = Module(Card())
    module.automatic_optimization = "manual" not in cause
    config = elastic(16, recover_oom=True, rest={"sharding": {"enable": "3" in cause, "stage": 3}})
    with pytest.raises(rtx.ConfigError, match=f"recover_oom cannot be used with .*{cause}"):
        make_trainer(strategy=rtx.RTXStrategy(config)).fit(
            module, DataLoader(on_card(Card()).dataset, 8)
        )


@pytest.mark.ranks(2)
def test_the_settings_do_not_stay_silent_without_elasticity(device):
    with pytest.warns(UserWarning, match="do not act, since elasticity is off"):
        loops.trainer(on_card(Card()), {"elasticity": {"recover_oom": True}}, device)


class Hungry(Deep):
    """Each sample holds 8 MiB of the card until its backward, and needs as much again there."""

    def forward(self, inputs, _=None):
        outputs = super().forward(inputs)
        ballast = outputs.flatten(1)[:, :1].expand(-1, 2**21).sin()
        return outputs + 0 * ballast.mean()


@pytest.mark.ranks(1, 2)
@every_front_end
def test_a_card_that_is_really_full_recovers(run, nccl_device, rank):
    job = on_card(card := Card(), 32, batch_size=8, model=Hungry)
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    run(on_card(Card(), 32), RECOVER, nccl_device)  # after which cuBLAS has its workspaces
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 96 * 2**20
    torch.cuda.set_per_process_memory_fraction(1.0 if rank else room / total)
    try:
        found = run(job, RECOVER, nccl_device)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert rank or card.sizes[-1] < 8
    assert_close(found.weights, one_process(on_card(Card(), 32), global_batch=16), 1e-4)
