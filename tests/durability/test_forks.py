"""A data loader's worker is forked from a rank that has threads and process groups."""

import gc

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

import lightning_rtx as rtx


def collecting(samples):
    gc.collect()
    return samples


@pytest.mark.ranks(2)
def test_a_worker_does_not_hang_on_the_garbage_of_an_earlier_run():
    rtx.LossScaler()
    gc.disable()
    try:
        cycle = [dist.new_group()]
        dist.destroy_process_group(cycle[0])
        cycle.append(cycle)
        del cycle
        loader = DataLoader([7], num_workers=1, collate_fn=collecting, timeout=10)
        assert list(loader) == [[7]]
    finally:
        gc.enable()
