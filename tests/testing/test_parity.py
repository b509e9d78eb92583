import pytest
import torch

import lightning_rtx as rtx
from lightning_rtx.testing import assert_loss_parity, compare_losses
from tests.compare import noise
from tests.trainer.kit import WIDTH, Regressor

DATA = noise(0, 200, WIDTH)


class WithAdam(Regressor):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


class Summed(Regressor):
    def training_step(self, batch):
        return self.loss(batch) * len(batch) / 32


@pytest.mark.parametrize(("ranks", "accumulation"), [(2, 2), (4, 1)])
def test_several_ranks_follow_one_with_the_default_config(device, ranks, accumulation):
    report = assert_loss_parity(
        WithAdam,
        DATA,
        global_batch_size=32,
        steps=30,
        world_size=ranks,
        accelerator=device,
        accumulate_grad_batches=accumulation,
    )
    assert 0 < report.max_delta < 1e-3
    assert report.single[0] == pytest.approx(WithAdam().loss(DATA[:32]).item(), abs=1e-5)
    assert report.multi[-1] < 0.8 * report.multi[0]


def test_a_summed_loss_is_reported():
    with pytest.raises(AssertionError, match="first diverge at step 0"):
        assert_loss_parity(Summed, DATA, global_batch_size=32, steps=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"world_size": 3}, "cannot be split"),
        ({"steps": 0}, "steps=0"),
        ({"devices": 2}, "devices"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(rtx.ConfigError, match=message):
        compare_losses(Regressor, DATA, **{"global_batch_size": 32, "steps": 2} | arguments)
