"""N cards compute the one-card gradient, whatever the micro-batches weigh."""

import math

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

import lightning_rtx as rtx
from tests.compare import assert_same_on_all_ranks, bits, error, noise
from tests.harness import Job, one_process
from tests.trainer.kit import EXACT, WIDTH, Regressor, assert_close, batches, fit


class Counting(Regressor):
    """A batch is rows, and the index of the branch that they take."""

    def __init__(self, branches=1):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(branches))

    def mean_loss(self, rows, branch):
        return (self.heads[branch](self(rows)).float() - rows).square().mean()

    def training_step(self, batch):
        rows, branch = batch
        if len(rows) == 1:
            return None
        return {"loss": self.mean_loss(rows, branch), "num_items": torch.tensor(len(rows))}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5, weight_decay=0.1)


def dealt(sizes, rank, branches):
    """Size 1 makes `training_step` return None, and size 0 gives a NaN mean of no items."""
    return [
        (noise(10 * index + rank, pair[rank % 2], WIDTH), index % max(1, branches - 1))
        for index, pair in enumerate(sizes)
    ]


def expected_of(kind, branches=1, accumulation=1, before_step=None):
    """What one process makes of such a module, on the batches of `SIZES`."""

    def loss(net, batch, *_):
        return None if len(batch[0]) < 2 else (net.mean_loss(*batch), len(batch[0]))

    def micro_batch(index, rank):  # the last window is filled up with batches that weigh nothing
        return dealt(SIZES + [(0, 0)] * accumulation, rank, branches)[index]

    module, steps = kind(branches), range(math.ceil(len(SIZES) / accumulation))
    job = Job(
        lambda: module,
        loss,
        lambda _: module.configure_optimizers(),
        steps,
        micro_batch,
        accumulation,
    )
    return one_process(job, before_step=before_step)


SIZES = [(3, 60), (60, 3), (8, 1), (0, 1), (1, 1), (0, 1), (1, 5), (7, 0), (3, 60)]


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("accumulation", [1, 2, 4])
@pytest.mark.parametrize("branches", [1, 3])  # of which the last is never taken
def test_the_weights_are_those_of_one_process(rank, device, accumulation, branches):
    module = Counting(branches)
    strategy = rtx.RTXStrategy(EXACT, find_unused_parameters=branches > 1)
    items = dealt(SIZES, rank, branches)
    trainer = fit(module, items, device, strategy, accumulate_grad_batches=accumulation)
    assert_close(module, expected_of(Counting, branches, accumulation), 1e-6)
    assert_same_on_all_ranks(module.parameters())
    assert trainer.callback_metrics["rtx/skipped_steps"] == {1: 3, 2: 1, 4: 0}[accumulation]
    assert branches == 1 or module.heads[-1].weight.grad is None


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["norm", "value", "norm after an edit"])
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-6), ("16-mixed", 1e-4)])
def test_clipping_sees_true_gradients(rank, device, algorithm, precision, tolerance):
    class Editing(Counting):
        def on_before_optimizer_step(self, optimizer):
            self.heads[0].weight.grad.data.mul_(9)

    def clip(expected):
        if "edit" in algorithm:
            Editing.on_before_optimizer_step(expected, None)
        if algorithm == "value":
            return nn.utils.clip_grad_value_(expected.parameters(), 0.01)
        return nn.utils.clip_grad_norm_(expected.parameters(), 0.01)

    module = Editing() if "edit" in algorithm else Counting()
    fit(
        module,
        dealt(SIZES, rank, 1),
        device,
        plugins=rtx.RTXPrecision(precision),
        gradient_clip_val=0.01,
        gradient_clip_algorithm=algorithm.split()[0],
    )
    assert_close(module, expected_of(Counting, before_step=clip), tolerance)


@pytest.mark.ranks(2)
def test_a_weight_does_not_eat_the_range_of_fp16(rank, device):
    class Claiming(Regressor):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "num_items": self.counts[batch_idx]}

    def train(*counts):
        module = Claiming()
        module.counts = counts
        fit(module, batches(rank), device, plugins=rtx.RTXPrecision())
        return bits(module.parameters())

    assert train(4096, 4096, 4096, 4096) == train(4096, 1, 2**20, 1) == train(1, 1, 1, 1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("strategy", ["rtx", "ddp"])
def test_a_loader_may_yield_none_and_a_sparse_model_may_return_it(rank, strategy):
    class Sparse(Regressor):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(20, WIDTH, sparse=True)

        def training_step(self, batch):
            return (
                None if batch.isnan().any() else self.loss(batch + self.table(batch.argmax(1) % 20))
            )

    items, module, expected = batches(0), Sparse(), Sparse()
    fit(expected, items, strategy=DDPStrategy())
    gap = None if strategy == "rtx" else items[0] * math.nan
    mine = [item if index % 2 == rank else gap for index, item in enumerate(items)]
    strategy = rtx.RTXStrategy(EXACT) if strategy == "rtx" else DDPStrategy()
    fit(module, mine, strategy=strategy, plugins=rtx.RTXPrecision("32-true"))
    assert_close(module, expected, 1e-6)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("avg", [True, False])
def test_gradient_merge_averages_or_sums_and_weighs_no_short_window(rank, device, avg):
    module, expected = Regressor(), Regressor()
    config = {**EXACT, "gradient_merge": {"enable": True, "k_steps": 3, "avg": avg}}
    assert fit(module, batches(rank, 5), device, rtx.RTXStrategy(config)).global_step == 2
    optimizer = expected.configure_optimizers()
    for window in (slice(0, 3), slice(3, 5)):
        pairs = list(zip(batches(0, 5), batches(1, 5), strict=True))[window]
        optimizer.zero_grad()
        sum(expected.loss(torch.cat(p)) / (3 if avg else 1) for p in pairs).backward()
        optimizer.step()
    assert_close(module, expected, 1e-6)
    with pytest.raises(rtx.ConfigError, match="k_steps=3 conflicts with accumulate_grad_batches=2"):
        fit(module, [], device, rtx.RTXStrategy(config), accumulate_grad_batches=2)


@pytest.mark.ranks(2)
def test_a_rank_that_returns_none_still_serves_sync_batch_norm(rank, nccl_device):
    class Leaving(Regressor):
        def __init__(self):
            super().__init__()
            self.net.insert(1, nn.BatchNorm1d(WIDTH))

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            return None if batch_idx % 2 == rank else loss

    trainer = fit(Leaving(), batches(rank), nccl_device, sync_batchnorm=True)
    assert (trainer.global_step, trainer.callback_metrics["rtx/skipped_steps"]) == (4, 0)
    assert_same_on_all_ranks(trainer.lightning_module.parameters())


@pytest.mark.ranks(2)
def test_a_fused_optimizer_gets_the_weighted_and_clipped_gradient(rank, device):
    class Fused(Counting):
        def configure_optimizers(self):  # with so large an eps, a step follows the gradient's size
            return torch.optim.AdamW(self.parameters(), 1.0, eps=1.0, fused=True)

    module = Fused()
    fit(module, dealt(SIZES, rank, 1), device, gradient_clip_val=0.1)
    expected = expected_of(
        Fused, before_step=lambda net: nn.utils.clip_grad_norm_(net.parameters(), 0.1)
    )
    assert_close(module, expected, 1e-6)
    assert error(module.heads[0].weight.grad, expected.heads[0].weight.grad) < 1e-5
