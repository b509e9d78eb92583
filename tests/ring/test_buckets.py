"""The buckets that a run gets by default."""

from unittest import mock

import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from lightning_rtx._comm.hook import BucketReducer
from lightning_rtx._session.ddp import ddp_arguments
from tests.harness import Job, loops


class Deep(nn.Sequential):
    """16 MiB of gradients, in layers of a quarter."""

    def __init__(self):
        super().__init__(*(nn.Linear(256, 256, bias=False) for _ in range(64)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("run", [loops.trainer, loops.fabric, loops.careless_accelerate])
@pytest.mark.parametrize("ddp", [{}, {"find_unused_parameters": True}])
def test_the_last_bucket_of_a_backward_is_small(run, ddp):
    sizes, reduce = [], BucketReducer.reduce

    def watched(reducer, bucket):
        del sizes[bucket.index() :]
        sizes.append(bucket.buffer().nbytes / 2**20)
        return reduce(reducer, bucket)

    job = Job(Deep, lambda net, *_: net(torch.ones(256)).sum(), steps=range(3), ddp=ddp)
    with mock.patch.object(BucketReducer, "reduce", watched):
        run(job, {})
    assert (sum(sizes), max(sizes)) == (16, 4)
    assert sizes[-1] <= 1


@pytest.mark.parametrize(
    ("kind", "ranks", "mib"), [("cpu", 2, 8), ("cpu", 8, 32), ("cuda", 2, 64), ("cuda", 8, 128)]
)
def test_a_large_models_buckets_follow_the_device_and_the_world_size(kind, ranks, mib):
    module = nn.Linear(2**15, 2**15, device="meta")
    given = ddp_arguments(rtx.RTXConfig(), {}, module, torch.device(kind), ranks)
    assert given["bucket_cap_mb"] == mib


def test_a_given_bucket_size_is_the_only_one():
    given = ddp_arguments(rtx.RTXConfig(), {"bucket_cap_mb": 3}, Deep(), torch.device("cpu"), 2)
    assert given == {"bucket_cap_mb": 3, "gradient_as_bucket_view": True}
