"""The CUDA executors' own code, on CPU ranks."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import lightning_rtx as rtx
from lightning_rtx._comm import engine
from lightning_rtx._comm.executors import SideStream, StreamExecutor, ThreadExecutor
from lightning_rtx._comm.links import GlooLink, NcclLink, StagedLink
from tests.codecs.backends import NEEDS_INTERPRETER, load
from tests.compare import assert_same_on_all_ranks, bits, error, noise, true_mean
from tests.ring.fake_cuda import FakeCuda, StrictNccl
from tests.ring.test_hook import stack


class Watched:
    """Kernels whose launches go into the log."""

    def __init__(self, kernels, cuda):
        self.kernels, self.cuda = kernels, cuda

    def bind(self, *args):
        kernel = self.kernels.bind(*args)
        return lambda *args: (self.cuda.note("kernel"), kernel(*args))


@contextlib.contextmanager
def as_on_a_card(transport="nccl", kernels="Numba"):
    cuda = FakeCuda()
    cuda.nccl = StrictNccl(cuda)

    def executor_for(comm, device, on_failure):
        stream = SideStream(device, cuda)
        if transport == "nccl":
            return StreamExecutor(NcclLink(comm, device), stream)
        return ThreadExecutor(StagedLink(GlooLink(comm), device), on_failure, stream)

    with (
        mock.patch.object(engine, "executor_for", executor_for),
        mock.patch.object(engine, "kernels_for", return_value=Watched(load(kernels)[0], cuda)),
        mock.patch.object(dist, "batch_isend_irecv", cuda.nccl.batch_isend_irecv),
    ):
        yield cuda
    assert not cuda.nccl.queue


def reduced(rank, shape_lists, **fields):
    results = []
    with rtx.Ring(**fields) as ring:
        for shapes in shape_lists:
            tensors = [noise(rank, *shape) for shape in shapes]
            ring.all_reduce(tensors)
            results += tensors
    return results


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("transport", ["nccl", "gloo"])
@pytest.mark.parametrize("compression", ["none", "int8"])
def test_the_results_are_the_cpu_executors(rank, transport, compression):
    # From fewer tiles than ranks, over lanes of unequal length, to many messages.
    calls = [[(1,)], [(100, 100)], [(200, 100)], [(7,), (129, 400)], [(700, 500), (40_000,)]]
    expected = bits(reduced(rank, calls, compression=compression))
    for fields in [{}, {"buffer_size": 5000, "streams": 1}, {"buffer_size": 20_000, "streams": 3}]:
        with as_on_a_card(transport):
            assert bits(reduced(rank, calls, compression=compression, **fields)) == expected


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kernels", ["torch", pytest.param("Triton", marks=NEEDS_INTERPRETER)])
def test_the_cards_codecs_give_the_mean(rank, kernels):
    with as_on_a_card(kernels=kernels):
        (found,) = reduced(rank, [[(300, 260)]])
    assert error(found, true_mean(lambda r: noise(r, 300, 260))) < 0.02
    assert_same_on_all_ranks([found])


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("transport", ["nccl", "gloo"])
@pytest.mark.parametrize("overlap", [True, False])
def test_a_backward_is_queued_on_the_side_stream_and_then_rejoined(rank, transport, overlap):
    def gradients():
        model = DistributedDataParallel(stack(), bucket_cap_mb=0.1)
        with rtx.Ring(overlap=overlap) as ring:
            ring.attach(model)
            for _ in range(2):
                model(noise(rank, 8, 150)).square().mean().backward()
        return bits(p.grad for p in model.parameters())

    expected = gradients()
    with as_on_a_card(transport) as cuda:
        assert gradients() == expected
    assert {what for stream, what in cuda.log if stream == "caller"} == {"waits for side"}
    assert cuda.log[-1] == ("caller", "waits for side")
    # Whenever the side stream takes up work again, it first waits for the gradients.
    for before, entry in zip([("caller",), *cuda.log], cuda.log, strict=False):
        assert before[0] == "side" or entry == ("side", "waits for caller")


@pytest.mark.ranks(2)
def test_steady_state_needs_no_thread_buffer_or_timer():
    others = set(threading.enumerate())
    with as_on_a_card() as cuda, rtx.Ring() as ring:
        seen = []
        for _ in range(5):
            ring.all_reduce(torch.ones(500, 500))
            seen.append((cuda.events_made, len(cuda.nccl.addresses)))
        assert others >= set(threading.enumerate())
    assert seen[0] == seen[-1]


@pytest.mark.ranks(2)
def test_a_stall_is_counted_once_the_card_has_passed_it():
    with as_on_a_card() as cuda, rtx.Ring() as ring:
        waits = []
        for is_drained in [True, True, False, True]:
            cuda.is_drained = is_drained
            ring.all_reduce(torch.ones(5))
            waits.append(ring.stats.wait_seconds)
    assert waits == pytest.approx([0, 0.005, 0.005, 0.015])


@pytest.mark.ranks(2)
def test_after_a_transport_error_nothing_more_is_sent():
    with as_on_a_card(), rtx.Ring() as ring:
        ring.all_reduce(torch.ones(500, 500))
        with (
            mock.patch.object(dist, "batch_isend_irecv", side_effect=RuntimeError("aborted")),
            pytest.raises(rtx.RingError, match=r"lost contact.*aborted"),
        ):
            ring.all_reduce(torch.ones(500, 500))
        dist.barrier()
        with pytest.raises(rtx.RingError, match="out of step"):
            ring.all_reduce(torch.ones(500, 500))
        dist.barrier()
