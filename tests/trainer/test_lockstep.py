"""Ranks with unequal numbers of batches."""

import warnings

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, IterableDataset

import lightning_rtx as rtx
from tests.compare import bits
from tests.harness import assert_close
from tests.trainer.kit import Regressor, as_loader, batches, fit, make_trainer


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Boasting(Stream):
    def __len__(self):
        return 5


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("accumulation", [1, 2])
def test_streams_end_their_epochs_together(rank, device, accumulation):
    settings = {"max_epochs": 2, "accumulate_grad_batches": accumulation}
    module, expected, trainer = Regressor(), Regressor(), make_trainer(device, **settings)
    loader = DataLoader(Stream(batches(rank, [5, 3, 4][rank])), batch_size=None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, loader, as_loader(batches(0, 1)))
    fit(expected, batches(rank, 3), device, **settings)
    assert bits(module.parameters()) == bits(expected.parameters())
    assert sum("fewest, here rank 1" in str(w.message) for w in caught) == (rank == 0)


@pytest.mark.ranks(2)
def test_unequal_or_untrue_lengths_are_an_error_on_every_rank(rank, device):
    with pytest.raises(rtx.RingError, match="unequal numbers of training batches: 3, 4"):
        fit(Regressor(), batches(rank, 3 + rank), device)
    for stream in [Boasting(batches(rank, 5 - 2 * rank)), Stream(batches(rank, 2 - 2 * rank))]:
        with pytest.raises(rtx.RingError, match="the epoch of rank 1 has ended"):
            make_trainer(device).fit(Regressor(), DataLoader(stream, batch_size=None))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("has_length", [True, False])
def test_a_run_that_counts_only_steps_sees_every_batch_as_in_stock(rank, has_length):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(items)

    def run(strategy):
        loader = torch.utils.data.DataLoader(items if has_length else Stream(), batch_size=None)
        make_trainer("cpu", strategy, max_epochs=None, max_steps=7).fit(
            module := Regressor(), loader
        )
        return module

    items = batches(rank, 2 + rank)
    assert_close(run(None), run(DDPStrategy()), 1e-6)
