from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lightning_rtx as rtx
from lightning_rtx._comm import Communicator, communicator


@pytest.mark.ranks(3)
def test_a_disagreement_raises_the_callers_error_on_every_rank(rank, device):
    comm = Communicator.of(device=torch.empty(0, device=device).device)
    comm.require_same({"the length": 5}, error=rtx.ElasticityConfigError)
    told = "disagree on the length: 5 on ranks 0, 2; 600 on rank 1"
    with pytest.raises(rtx.ElasticityConfigError, match=told):
        comm.require_same({"the length": [5, 600, 5][rank]}, error=rtx.ElasticityConfigError)
    with pytest.raises(
        rtx.RingError, match="disagree on a seed: absent on rank 0; 1 on ranks 1, 2"
    ):
        comm.require_same({"a seed": 1} if rank else {})
    assert comm.all_gather_object(rank) == [0, 1, 2]


@pytest.mark.ranks(1)
def test_over_nccl_a_small_message_lies_on_the_ranks_own_card():
    ours, other, host = map(torch.device, ("cuda:3", "cuda:1", "cpu"))
    comm = Communicator.of(device=ours)
    assert comm.comm_device(other) == host
    comm.backends = {"cuda": "nccl"}
    assert [comm.comm_device(host), comm.comm_device(other)] == [ours, other]


@pytest.mark.ranks(3)
def test_objects_of_any_size_are_gathered_through_a_small_buffer(rank, device):
    def value(rank):
        return {"bytes": bytes([rank]) * [10, 5000, 0][rank]}

    comm = Communicator.of(device=torch.empty(0, device=device).device)
    with (
        mock.patch.object(communicator, "_STAGED_BYTES", 900),
        mock.patch.object(dist, "gather", wraps=dist.gather) as gather,
    ):
        found = comm.gather_object(value(rank))
    assert found == (None if rank else [value(0), value(1), value(2)])
    assert {call.args[0].nbytes for call in gather.call_args_list} == {300}
