"""The ring's executors on cards: their results, their streams and their calls."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from simcard import probes
from torch.nn.parallel import DistributedDataParallel

import lightning_rtx as rtx
from lightning_rtx._comm import engine, tiling
from lightning_rtx._comm.codecs.formats import INT8
from lightning_rtx._comm.codecs.reference import TorchKernels
from tests.compare import assert_same_on_all_ranks, bits, error, noise, true_mean
from tests.ring.test_hook import stack

TRANSPORTS = pytest.mark.parametrize("transport", ["nccl", "gloo"])


@contextlib.contextmanager
def ring_over(transport, **fields):
    """Over gloo, the ring makes its own group too, as it does where that is the default."""
    with (
        mock.patch.object(engine, "new_group", return_value=dist.new_group(backend=transport)),
        rtx.Ring(**fields) as ring,
    ):
        yield ring


def reduced(rank, shape_lists, transport, device, **fields):
    results = []
    with ring_over(transport, **fields) as ring:
        for shapes in shape_lists:
            tensors = [noise(rank, *shape).to(device) for shape in shapes]
            ring.all_reduce(tensors)
            results += tensors
    return results


@pytest.mark.simulated  # whose kernels round as the CPU's do
@pytest.mark.ranks(2, 3, 4)
@TRANSPORTS
@pytest.mark.parametrize("compression", ["none", "int8"])
@pytest.mark.parametrize("algorithm", ["ring", "direct"])
def test_the_results_are_the_cpu_executors(rank, transport, compression, algorithm, nccl_device):
    chosen = {"compression": compression, "algorithm": algorithm}
    # From fewer tiles than ranks, over lanes of unequal length, to many messages.
    calls = [[(1,)], [(100, 100)], [(200, 100)], [(7,), (129, 400)], [(700, 500), (40_000,)]]
    expected = bits(reduced(rank, calls, "gloo", "cpu", **chosen))
    for fields in [{}, {"buffer_size": 5000, "streams": 1}, {"buffer_size": 20_000, "streams": 3}]:
        assert bits(reduced(rank, calls, transport, nccl_device, **chosen, **fields)) == expected


@pytest.mark.ranks(3)
def test_plain_torch_on_the_card_gives_the_mean(rank, nccl_device):
    with mock.patch.object(engine, "kernels_for", return_value=TorchKernels()):
        (found,) = reduced(rank, [[(300, 260)]], "nccl", nccl_device)
    assert error(found, true_mean(lambda r: noise(r, 300, 260))) < 0.02
    assert_same_on_all_ranks([found])


@contextlib.contextmanager
def noting_launches():
    """Give a list of the streams on which the ring's kernels are launched."""
    streams, stock = [], engine.kernels_for

    def kernels_for(*arguments):
        def bind(*arguments):
            kernel = kernels.bind(*arguments)
            return lambda *args: (streams.append(torch.cuda.current_stream()), kernel(*args))

        kernels = stock(*arguments)
        return mock.Mock(bind=bind)

    with mock.patch.object(engine, "kernels_for", kernels_for):
        yield streams


@pytest.mark.ranks(2, 3)
@TRANSPORTS
@pytest.mark.parametrize("overlap", [True, False])
def test_a_backward_is_exchanged_on_side_streams(rank, transport, overlap, nccl_device):
    def backward(net):
        for _ in range(2):
            net.zero_grad()
            net(noise(rank, 8, 150).cuda()).square().mean().backward()
        return torch.cat([parameter.grad.flatten() for parameter in net.parameters()])

    expected = backward(DistributedDataParallel(stack().cuda()))
    model = DistributedDataParallel(stack().cuda(), bucket_cap_mb=0.1)
    with noting_launches() as streams, ring_over(transport, overlap=overlap) as ring:
        ring.attach(model)
        assert 0 < error(backward(model), expected) < 0.03
    assert len({stream.stream_id for stream in streams}) == 2
    assert all(stream.priority < 0 for stream in streams)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("streams", [1, 2, 3])
def test_a_bucket_takes_five_calls_and_the_next_one_another_stream(rank, streams, nccl_device):
    model = DistributedDataParallel(stack(100, 6).cuda(), bucket_cap_mb=0.03)
    transfers, stock = [], dist.all_to_all_single

    def transfer(*arguments):
        transfers.append(torch.cuda.current_stream().stream_id)
        return stock(*arguments)

    with (
        noting_launches() as launches,
        mock.patch.object(dist, "all_to_all_single", transfer),
        rtx.Ring(streams=streams, algorithm="direct") as ring,
    ):
        ring.attach(model)
        for _ in range(2):
            transfers.clear()
            launches.clear()
            model(noise(rank, 8, 100).cuda()).square().mean().backward()
    assert len(transfers) == 2 * 6
    assert len(launches) <= 3 * 6
    assert transfers[::2] == transfers[1::2]
    assert all(len(set(transfers[i : i + 2 * streams])) == streams for i in range(0, 7, 2))


@pytest.mark.simulated
@pytest.mark.ranks(2)
def test_the_transfers_of_two_communicators_take_turns(nccl_device):
    """Each transfer writes to one tensor, so two that could overlap are a race."""
    shared, backends = torch.zeros(1, device=nccl_device), set()

    def write(backend, _calls):
        backends.add(backend)
        shared.add_(1)

    with rtx.Ring(streams=1) as one, rtx.Ring(streams=1) as other:
        routes = [ring._session._models.ring.route(shared.device) for ring in (one, other)]
        layouts = [tiling.tensor_layout((64, 64), INT8)]
        jobs = [
            (each.planner.plan(layouts, torch.float32), shared.new_ones(4096)) for each in routes
        ]
        with probes.observing_nccl(write):
            for route, job in zip(routes * 2, jobs * 2, strict=True):
                route.executor.submit(*job)
        for route in routes:
            route.executor.join()
    assert len(backends) == 2


@pytest.mark.ranks(2)
def test_steady_state_needs_no_worker_thread_buffer_or_timer(nccl_device):
    others, values = set(threading.enumerate()), torch.ones(500, 500, device=nccl_device)
    with mock.patch.object(torch.cuda, "Event", wraps=torch.cuda.Event) as made, rtx.Ring() as ring:
        seen = []
        for _ in range(5):
            ring.all_reduce(values)
            timers = sum("enable_timing" in call.kwargs for call in made.call_args_list)
            seen.append((timers, torch.cuda.memory_allocated()))
        assert {t.name for t in set(threading.enumerate()) - others} == {"rtx-health", "rtx-helper"}
    assert seen[1] == seen[-1]


@pytest.mark.simulated
@pytest.mark.ranks(2)
def test_a_stall_is_counted_once_the_card_has_passed_it(nccl_device):
    model = DistributedDataParallel(stack(64, 1).cuda())
    inputs, waits = torch.ones(64, device=nccl_device), []
    with rtx.Ring() as ring:
        ring.attach(model)
        for has_passed in [True, True, True, False, True]:
            if has_passed:
                torch.cuda.synchronize()
            model(inputs).sum().backward()
            waits.append(ring.stats.wait_seconds)
    assert waits[0] < waits[1] < waits[2] == waits[3] < waits[4]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("said", "told"),
    [
        ("NCCL communicator was aborted", r"lost contact.*aborted"),
        (
            "NCCL error: Error while creating shared memory segment /dev/shm/nccl-x (size 9637888)",
            r"^NCCL cannot get the shared memory.*--shm-size.*NCCL_CUMEM_HOST_ENABLE=0.*9637888",
        ),
    ],
    ids=["lost peer", "shared memory"],
)
def test_after_a_transport_error_nothing_more_is_sent(said, told, nccl_device):
    values = torch.ones(500, 500, device=nccl_device)
    with rtx.Ring() as ring:
        ring.all_reduce(values)
        with (
            mock.patch.object(dist, "all_to_all_single", side_effect=RuntimeError(said)),
            pytest.raises(rtx.RingError, match=told),
        ):
            ring.all_reduce(values)
        dist.barrier()
        with pytest.raises(rtx.RingError, match="out of step"):
            ring.all_reduce(values)
        dist.barrier()
