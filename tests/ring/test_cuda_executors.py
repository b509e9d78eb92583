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
from lightning_rtx._comm.executors import SideStreams, StreamExecutor, ThreadExecutor
from lightning_rtx._comm.links import CollectiveLink, PointToPointLink, StagedLink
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

    def executor_for(comm, device, streams, on_failure, *, gloo_collectives):
        side = SideStreams(device, streams, cuda)
        if transport == "nccl":
            with mock.patch.dict(comm.backends, cpu="nccl"):
                return StreamExecutor(CollectiveLink(comm, device), side)
        host = CollectiveLink(comm, device) if gloo_collectives else PointToPointLink(comm)
        return ThreadExecutor(StagedLink(host, device), streams, on_failure, side)

    with contextlib.ExitStack() as stack:
        watched = Watched(load(kernels)[0], cuda)
        stack.enter_context(mock.patch.object(engine, "executor_for", executor_for))
        stack.enter_context(mock.patch.object(engine, "kernels_for", return_value=watched))
        for name in ("batch_isend_irecv", "all_to_all_single") if transport == "nccl" else ():
            stack.enter_context(mock.patch.object(dist, name, getattr(cuda.nccl, name)))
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
@pytest.mark.parametrize("algorithm", ["ring", "direct"])
def test_the_results_are_the_cpu_executors(rank, transport, compression, algorithm):
    chosen = {"compression": compression, "algorithm": algorithm}
    # From fewer tiles than ranks, over lanes of unequal length, to many messages.
    calls = [[(1,)], [(100, 100)], [(200, 100)], [(7,), (129, 400)], [(700, 500), (40_000,)]]
    expected = bits(reduced(rank, calls, **chosen))
    for fields in [{}, {"buffer_size": 5000, "streams": 1}, {"buffer_size": 20_000, "streams": 3}]:
        with as_on_a_card(transport):
            assert bits(reduced(rank, calls, **chosen, **fields)) == expected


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
    rejoin = [("caller", "waits for side 1"), ("caller", "waits for side 2")]
    assert {entry for entry in cuda.log if entry[0] == "caller"} == set(rejoin)
    assert cuda.log[-2:] == rejoin
    # Whenever a side stream takes up work again, it first waits for the gradients.
    awake = set()
    for stream, what in cuda.log:
        assert stream in {"caller", *awake} or what in (
            "waits for caller",
            "waits for side 1",
            "waits for side 2",
        )
        awake = (
            set()
            if stream == "caller"
            else awake | {stream}
            if what == "waits for caller"
            else awake
        )


@pytest.mark.ranks(3)
@pytest.mark.parametrize("streams", [1, 2, 3])
def test_a_bucket_takes_five_calls_and_the_next_one_another_stream(rank, streams):
    model = DistributedDataParallel(stack(100, 6), bucket_cap_mb=0.03)
    with as_on_a_card() as cuda, rtx.Ring(streams=streams) as ring:
        ring.attach(model)
        for _ in range(2):
            cuda.log.clear()
            model(noise(rank, 8, 100)).square().mean().backward()
    transfers = [stream for stream, what in cuda.log if what == "transfer"]
    assert len(transfers) == 2 * 6
    assert sum(what == "kernel" for _, what in cuda.log) <= 3 * 6
    assert transfers[::2] == transfers[1::2]
    assert all(len(set(transfers[i : i + 2 * streams])) == streams for i in range(0, 7, 2))


@pytest.mark.ranks(2)
def test_the_transfers_of_two_communicators_take_turns(rank):
    models = [DistributedDataParallel(stack(64, 1)) for _ in range(2)]
    with as_on_a_card() as cuda, rtx.Ring(streams=1) as one, rtx.Ring(streams=1) as other:
        one.attach(models[0])
        other.attach(models[1])
        cuda.log.clear()
        models[1](models[0](torch.ones(64))).sum().backward()
    first = cuda.log.index(("side 1", "transfer"))
    assert ("side 2", "transfer") not in cuda.log[first:]
    assert ("side 1", "waits for side 2") in cuda.log[:first]


@pytest.mark.ranks(2)
def test_steady_state_needs_no_worker_thread_buffer_or_timer():
    others = set(threading.enumerate())
    with as_on_a_card() as cuda, rtx.Ring() as ring:
        seen = []
        for _ in range(5):
            ring.all_reduce(torch.ones(500, 500))
            seen.append((cuda.events_made, len(cuda.nccl.addresses)))
        assert {t.name for t in set(threading.enumerate()) - others} == {"rtx-store", "rtx-watch"}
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
            mock.patch.object(dist, "all_to_all_single", side_effect=RuntimeError("aborted")),
            pytest.raises(rtx.RingError, match=r"lost contact.*aborted"),
        ):
            ring.all_reduce(torch.ones(500, 500))
        dist.barrier()
        with pytest.raises(rtx.RingError, match="out of step"):
            ring.all_reduce(torch.ones(500, 500))
        dist.barrier()
