"""A bad step leaves the run as if its batch had never been."""

import math

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

import lightning_rtx as rtx
from tests.compare import assert_same_on_all_ranks, bits, gathered
from tests.trainer.kit import EXACT, WIDTH, Regressor, batches, fit
from tests.versions import needs_weight_averaging

PRECISIONS = ["16-mixed", "bf16-mixed", "bf16-true", "32-true"]


class Normed(Regressor):
    """With all the state that a step can move."""

    def __init__(self, fault=None, value=None, at=2):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(WIDTH))
        self.fault, self.value, self.at = fault, value, at
        self.net[0].weight.register_hook(self._spoil)

    def _is(self, fault):
        return self.fault == fault and self.global_rank == 1 and self.batch_index == self.at

    def _spoil(self, gradient):
        if self._is("before"):
            gradient = gradient.clone()
            gradient[3, 5] = self.value
        return gradient

    def training_step(self, batch, batch_idx):
        self.batch_index = batch_idx
        return self.loss(batch * math.nan if self._is("input") else batch)

    def on_after_backward(self):
        if self._is("after"):
            self.net[3].weight.grad[3, 5] = self.value

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, fused=True)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def everything(trainer):
    (optimizer,) = trainer.optimizers
    moments = [value for state in optimizer.state.values() for value in state.values()]
    assert_same_on_all_ranks([*trainer.lightning_module.parameters(), *moments])
    state = trainer.lightning_module.state_dict().values()
    return bits([*state, *moments]), optimizer.param_groups[0]["lr"]


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("compression", ["none", "int8"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_run_ends_as_one_that_never_saw_the_batch(rank, device, precision, compression):
    def train(module, items):
        strategy = rtx.RTXStrategy({"ring": {"compression": compression}})
        plugin = rtx.RTXPrecision(precision)
        return fit(module, items, device, strategy, plugins=plugin, gradient_clip_val=0.1)

    items = batches(rank)
    expected = everything(train(Normed(), items[:2] + items[3:]))
    faults = [(where, value) for where in ("before", "after") for value in (math.inf, 3e37)]
    for fault in [*faults, ("input",)]:
        trainer = train(Normed(*fault), items)
        assert everything(trainer) == expected, fault
        assert (trainer.global_step, trainer.callback_metrics["rtx/skipped_steps"]) == (4, 1)
        assert trainer.callback_metrics["rtx/loss_scale"] == (
            32768 if precision == "16-mixed" else 1
        )


@needs_weight_averaging
@pytest.mark.ranks(2)
@pytest.mark.parametrize("stock_ddp", [False, True])
def test_a_whole_window_is_taken_back_and_weight_averaging_passes_it_over(rank, device, stock_ddp):
    def train(module, items):
        return fit(
            module,
            items,
            device,
            DDPStrategy() if stock_ddp else None,
            plugins=rtx.RTXPrecision("32-true"),
            accumulate_grad_batches=2,
            callbacks=L.pytorch.callbacks.EMAWeightAveraging(decay=0.5),
        )

    items = batches(rank, 6)
    expected = everything(train(Normed(), items[:2] + items[4:]))
    assert everything(train(Normed("input", at=3), items)) == expected


@pytest.mark.ranks(2)
def test_an_overflow_lowers_the_scale_on_all_ranks_and_a_callback_sees_it(rank, device):
    class Watcher(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            scaler = trainer.precision_plugin.scaler
            seen.append((scaler.last_step_skipped, scaler.get_scale()))

    seen = []
    config = {"amp": {"enable": True, "decr_every_n_nan_or_inf": 1, "decr_ratio": 0.5}}
    fit(
        Normed("after", math.inf),
        batches(rank),
        device,
        rtx.RTXStrategy(config),
        callbacks=Watcher(),
    )
    assert gathered(seen) == [[(False, 32768)] * 2 + [(True, 16384), (False, 16384)]] * 2


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize(
    ("fault", "message"),
    [(("input",), "loss was not finite on rank 1"), (("after", 3e37), "'net.3.weight'")],
)
def test_every_rank_raises_divergence_error(rank, device, fault, message):
    strategy = rtx.RTXStrategy({"amp": {"max_consecutive_skips": 1}})
    with pytest.raises(rtx.DivergenceError, match=message):
        fit(Normed(*fault), batches(rank), device, strategy)


@pytest.mark.ranks(2)
def test_none_after_a_nan_forward_leaves_no_trace_in_batch_norm(rank, device):
    class Picky(Normed):
        def training_step(self, batch):
            loss = self.loss(batch)
            return loss if loss.isfinite() else None

    first, second = batches(rank, 2)
    found = fit(Picky(), [first, second * math.nan], device, accumulate_grad_batches=2)
    expected = fit(Picky(), [first], device)
    assert found.callback_metrics["rtx/skipped_steps"] == 0
    assert bits(found.model.buffers()) == bits(expected.model.buffers())


class Faint(Regressor):
    def training_step(self, batch):
        return self.loss(batch) * 1e-7

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 2e7)


@pytest.mark.ranks(2, 4)
def test_gradients_that_underflow_in_fp16_train_with_a_scale(rank, device):
    def progress(**amp):
        module, data = Faint(), batches(rank, 1)
        before = module.loss(data[0])
        fit(module, data * 6, device, rtx.RTXStrategy({**EXACT, "amp": amp}))
        return float((before - module.loss(data[0])).detach())

    in_fp32 = progress()
    assert in_fp32 > 0.1
    assert progress(enable=True, init_loss_scaling=1) == 0
    assert progress(enable=True) == pytest.approx(in_fp32, rel=0.02)
