"""Manual optimisation, several optimizers, and optimizers with a mind of their own."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward

import lightning_rtx as rtx
from tests.compare import assert_same_on_all_ranks, bits
from tests.trainer.kit import EXACT, WIDTH, Regressor, assert_close, batches, fit


class TwoParts(Regressor):
    """The second optimizer's gradient overflows on rank 1 in batch 1."""

    def __init__(self, is_gan):
        super().__init__()
        self.automatic_optimization, self.is_gan = False, is_gan
        self.judge = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))

    def losses(self, rows):
        if self.is_gan:
            yield (self.judge(self(rows)).float() - 1).square().mean(), [0]
            yield self.judge(self(rows).detach()).float().square().mean(), [1]
        else:
            yield (self.judge(self(rows)).float() - 1).square().mean(), [0, 1]

    def training_step(self, batch, batch_idx):
        for loss, indices in self.losses(batch):
            optimizers = [self.optimizers()[index] for index in indices]
            for optimizer in optimizers:
                optimizer.zero_grad()
            self.manual_backward(loss, num_items=len(batch))
            if 1 in indices and (batch_idx, self.global_rank) == (1, 1):
                self.judge[0].bias.grad[0] = math.inf
            for optimizer in optimizers:
                self.clip_gradients(optimizer, 0.5)
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.net, self.judge)]


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("is_gan", [True, False])
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-6), ("16-mixed", 2e-4)])
def test_each_optimizer_is_judged_on_its_own(
    rank, world_size, device, is_gan, precision, tolerance
):
    module, expected = TwoParts(is_gan), TwoParts(is_gan)
    fields = {"init_loss_scaling": 256, "incr_every_n_steps": 1, "decr_every_n_nan_or_inf": 1}
    plugin = rtx.RTXPrecision(precision, **fields)
    strategy = rtx.RTXStrategy(EXACT, find_unused_parameters=True)
    fit(module, batches(rank, size=3 + 20 * rank), device, strategy, plugins=plugin)

    optimizers = expected.configure_optimizers()
    ranks = [batches(r, size=3 + 20 * r) for r in range(world_size)]
    for step, parts in enumerate(zip(*ranks, strict=True)):
        for loss, indices in expected.losses(torch.cat(parts)):
            expected.zero_grad()
            loss.backward()
            for index in indices:
                nn.utils.clip_grad_norm_(optimizers[index].param_groups[0]["params"], 0.5)
                if (step, index) != (1, 1):
                    optimizers[index].step()
    assert_close(module, expected, tolerance)
    assert plugin.scaler.skipped_steps == 1
    assert plugin.scaler.get_scale() == (256 * 8 * 0.8 if precision == "16-mixed" else 1)


class Searching(Regressor):
    poisoned_call = None

    def on_fit_start(self):
        self.calls = 0

    def training_step(self, batch):
        self.calls += 1
        return self.loss(batch) * (math.nan if self.calls == self.poisoned_call else 1)

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")


@pytest.mark.ranks(2)
def test_lbfgs_follows_one_process_in_fp32(rank, device):
    module, expected = Searching(), Searching()
    fit(module, batches(rank, 2), device)
    optimizer = expected.configure_optimizers()
    for pair in zip(batches(0, 2), batches(1, 2), strict=True):

        def closure(pair=pair):
            optimizer.zero_grad()
            (loss := expected.loss(torch.cat(pair))).backward()
            return loss

        optimizer.step(closure)
    assert_close(module, expected, 1e-4)
    assert_same_on_all_ranks(module.parameters())


@pytest.mark.ranks(2)
def test_a_bad_evaluation_takes_the_whole_lbfgs_step_back(rank, device):
    module, expected = Searching(), Searching()
    module.poisoned_call = 3 if rank else None
    trainer = fit(module, batches(rank, 2), device)
    fit(expected, batches(rank, 2)[1:], device)
    assert trainer.callback_metrics["rtx/skipped_steps"] == 1
    assert bits(module.parameters()) == bits(expected.parameters())


@pytest.mark.ranks(2)
def test_what_cannot_be_a_transaction_is_refused_by_name(rank):
    with pytest.raises(rtx.ConfigError, match=r"LBFGS.*fp16"):
        fit(Searching(), batches(rank), plugins=rtx.RTXPrecision())
    with pytest.raises(rtx.ConfigError, match=r"LBFGS.*accumulation"):
        fit(Searching(), batches(rank), accumulate_grad_batches=2)

    module = Regressor()
    eager = torch.optim.Adam([module.net[0].weight])
    module.net[0].weight.register_post_accumulate_grad_hook(lambda _: eager.step())
    with pytest.raises(rtx.ConfigError, match="Adam steps during backward"):
        fit(module, batches(rank))
    assert_close(module, Regressor(), 0)

    module = Regressor()
    _apply_optimizer_in_backward(torch.optim.SGD, module.parameters(), {"lr": 0.1})
    with pytest.raises(rtx.ConfigError, match="in backward"):
        fit(module, batches(rank))
