"""Whose timeout bounds a wait for a peer."""

import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lightning_rtx as rtx
from lightning_rtx._comm import RingEngine, engine, starting_group, timeout_for
from lightning_rtx._config import RingConfig


def group_with(seconds):
    return dist.new_group(timeout=timedelta(seconds=seconds))


@pytest.fixture
def start_group():
    yield lambda timeout: dist.init_process_group(
        "gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout
    )
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("groups", "fields", "expected"),
    [(None, {}, 1800), (7, {}, 7), (7200, {}, 7200), (7, {"timeout": 60}, 60)],
)
def test_the_default_groups_timeout_applies_unless_the_rings_is_set(
    start_group, groups, fields, expected
):
    start_group(groups and timedelta(seconds=groups))
    for given in (None, dist.new_group()):  # torch gives a new group its default
        ring = RingEngine(given, RingConfig(**fields))
        assert ring.comm.timeout == ring.branch([[0]], "other").comm.timeout == expected
        ring.close()


def test_a_timeout_that_one_config_gave_the_group_does_not_bind_the_next(start_group):
    with starting_group(RingConfig(timeout=5)) as timeout:
        start_group(timeout)
    assert timeout > timedelta(minutes=1)
    assert timeout_for(RingConfig()) == 1800


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("groups", "fields", "setting"),
    [(2, {}, "the process group's timeout"), (600, {"timeout": 2}, "ring.timeout")],
)
def test_a_late_peer_is_an_error_that_names_the_setting(rank, groups, fields, setting):
    dist.barrier()
    with rtx.Ring(group := group_with(groups), **fields) as ring:
        if rank == 0:
            with pytest.raises(rtx.RingError, match=rf"within {setting} \(2 s\)"):
                ring.all_reduce(torch.ones(3))
        dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.ranks(2)
def test_a_rank_may_take_longer_than_the_timeout_to_compile_its_kernels(rank):
    check, values = engine.self_check, torch.tensor([float(rank)])

    def late(*args):
        time.sleep(3 * rank)
        check(*args)

    dist.barrier()
    with rtx.Ring(group := group_with(2)) as ring, mock.patch.object(engine, "self_check", late):
        ring.all_reduce(values)
        dist.barrier()
    dist.destroy_process_group(group)
    assert values == 0.5
