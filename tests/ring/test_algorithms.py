"""The choice between the two algorithms, and what differs between them."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lightning_rtx as rtx
from benchmarks import layouts
from benchmarks.scaling import cuda_calls
from lightning_rtx._comm import groups
from tests.compare import bits, error, noise, true_mean
from tests.ring import ALGORITHMS


def reduced(rank, group=None, **fields):
    with rtx.Ring(group, **fields) as ring:
        ring.all_reduce(values := noise(rank, 1024, 256))
    return values


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("machine_size", "algorithm"), [(4, "direct"), (2, "ring"), (1, "ring")])
def test_auto_is_direct_only_where_the_launcher_reports_one_machine(rank, machine_size, algorithm):
    results = {each: bits([reduced(rank, algorithm=each)]) for each in ALGORITHMS}
    assert results["direct"] != results["ring"]
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(machine_size)):
        assert bits([reduced(rank)]) == results[algorithm]


@pytest.mark.ranks(3)
def test_without_a_launcher_the_host_names_decide(rank):
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=""):
        assert bits([reduced(rank)]) == bits([reduced(rank, algorithm="direct")])
        with mock.patch("socket.gethostname", return_value=f"box{rank // 2}"):
            assert bits([reduced(rank)]) == bits([reduced(rank, algorithm="ring")])


@pytest.mark.ranks(3, 4)
def test_direct_sums_in_fp32_and_in_the_order_of_the_ranks(rank, world_size):
    """Divided by four, the terms are exact. On three ranks only the order is fixed."""
    total = sum(noise(each, 1024, 256) for each in range(world_size))
    found = reduced(rank, algorithm="direct", compression="none")
    assert found.equal(total / 4) if world_size == 4 else error(found, total / 3) < 1e-7


@pytest.mark.ranks(8)
def test_directs_error_hardly_grows_with_the_ranks(rank):
    pair, _ = dist.new_subgroups(2)
    two = error(
        reduced(rank, pair),
        (noise(rank, 1024, 256).double() + noise(rank ^ 1, 1024, 256)) / 2,
    )
    mean = true_mean(lambda each: noise(each, 1024, 256))
    direct, ring = (error(reduced(rank, algorithm=each), mean) for each in ALGORITHMS)
    assert direct < 1.2 * two < ring


def test_a_cards_step_takes_no_more_calls_on_eight_ranks_than_on_two():
    two, eight = (cuda_calls(layouts.llama(), ranks, "direct") for ranks in (2, 8))
    assert eight.total <= min(two.total, 400)


def test_nccl_groups_run_at_high_priority():
    with (
        mock.patch.object(groups.c10d, "high_priority_nccl") as options,
        mock.patch.object(dist, "new_group") as new_group,
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
    ):
        groups.new_group(5.0)
    assert new_group.call_args.kwargs["pg_options"] is options.return_value


@pytest.mark.ranks(2)
def test_a_cards_group_has_nccls_high_priority_stream(nccl_device):
    group = groups.new_group(30.0)
    assert group._get_backend(torch.device(nccl_device)).options.is_high_priority_stream
    dist.destroy_process_group(group)
