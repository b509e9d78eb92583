"""The modelled time, on cases whose answer is known."""

import pytest
import torch
import torch.distributed as dist
from simcard import timing
from torch import nn
from torch.nn.parallel import DistributedDataParallel

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

RATES = timing.Rates(flops=1e12, memory_bytes=1e11, link_bytes=1e9, latency=0, launch=0)
MEGABYTE = 10**6


def seconds(work, rates=RATES):
    with timing.modelled(rates):
        if dist.is_initialized():
            dist.barrier()
        start = timing.now()
        work()
        return pytest.approx(timing.now() - start, rel=1e-3)


def values(megabytes, device="cuda"):
    return torch.zeros(megabytes * MEGABYTE // 4, device=device)


def product(side=1000):
    """It takes 2 ms at the usual side."""
    with timing.hollow():
        matrix = torch.empty(side, side, device="cuda")
    return lambda: matrix @ matrix


def on_new_stream(work):
    with torch.cuda.stream(torch.cuda.Stream()):
        work()


def test_a_kernel_costs_its_flops_or_its_bytes():
    first, second = values(1), values(1)
    assert seconds(product()) == 2e9 / 1e12
    assert seconds(lambda: first + second) == 3e6 / 1e11
    assert seconds(first.neg_) == 2e6 / 1e11
    assert seconds(first.zero_) == 1e6 / 1e11
    assert seconds(lambda: first.view(2, -1).t()) == 0


def test_the_host_is_the_limit_for_small_kernels_and_runs_ahead_of_large_ones():
    rates, small, large = RATES._replace(launch=1e-4), torch.zeros(1, device="cuda"), product()
    assert seconds(lambda: [small.neg_() for _ in range(10)], rates) == 1e-3
    assert seconds(lambda: [large() for _ in range(10)], rates) == 1e-4 + 10 * 2e-3
    assert seconds(lambda: [(large(), timing.now()) for _ in range(10)], rates) == 10 * 2.1e-3


def test_kernels_share_the_card_and_an_upload_runs_beside_them():
    work, target, source = product(), values(3), values(3, "cpu").pin_memory()

    def upload():
        target.copy_(source, non_blocking=True)

    timing.now()
    assert seconds(lambda: (on_new_stream(work), work())) == 4e-3
    assert seconds(lambda: (upload(), work())) == 5e-3
    assert seconds(lambda: (on_new_stream(upload), work())) == 3e-3


def test_a_kernel_that_waits_for_an_upload_leaves_the_card_to_others():
    work, target, source = product(), values(3), values(3, "cpu").pin_memory()

    def upload_and_work():
        target.copy_(source, non_blocking=True)
        work()

    timing.now()
    assert seconds(lambda: (on_new_stream(upload_and_work), work())) == 5e-3
    assert seconds(lambda: (on_new_stream(upload_and_work), work(), work())) == 6e-3


def test_events_measure_the_modelled_time():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work = product()
    with timing.modelled(RATES):
        start.record()
        work()
        end.record()
        timing.now()
        assert start.elapsed_time(end) == pytest.approx(2.0)


def test_a_hollow_op_takes_as_long_as_a_real_one_and_gives_its_shapes():
    def step():
        layers = nn.Sequential(nn.Linear(600, 600), nn.GELU(), nn.Linear(600, 600)).cuda()
        inputs = torch.ones(500, 600, device="cuda")
        taken = seconds(lambda: layers(inputs).sum().backward())
        return taken.expected, [(p.grad.shape, p.grad.stride()) for p in layers.parameters()]

    taken, shapes = step()
    with timing.hollow():
        assert step() == (pytest.approx(taken), shapes)
    assert taken > 5 * 2 * 500 * 600 * 600 / 1e12


@pytest.mark.ranks(2, 4)
def test_a_collective_costs_its_bytes_and_hops_once_the_last_rank_is_ready(rank, nccl_device):
    size, data, work = dist.get_world_size(), values(4), product()
    theirs, rates = 4e-3 * (size - 1) / size, RATES._replace(latency=1e-5)
    assert seconds(lambda: dist.all_reduce(data), rates) == 2 * theirs + 2 * (size - 1) * 1e-5
    received = values(4)
    assert seconds(lambda: dist.all_to_all_single(received, data), rates) == theirs + 1e-5
    assert seconds(lambda: (rank or work(), dist.all_reduce(data))) == 2e-3 + 2 * theirs


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("link_bytes", "is_hidden"), [(1e9, True), (1e8, False)])
def test_ddp_hides_all_buckets_but_the_last_unless_the_link_is_slower(
    nccl_device, link_bytes, is_hidden
):
    """A layer's backward takes 8 ms, and its bucket 4 ms or 40."""
    rates = RATES._replace(link_bytes=link_bytes, memory_bytes=1e18)
    with timing.hollow():
        layers = nn.Sequential(*(nn.Linear(1000, 1000, False, device="cuda") for _ in range(5)))
        model = DistributedDataParallel(layers, bucket_cap_mb=3)
        inputs = torch.empty(2000, 1000, device="cuda", requires_grad=True)
        for _ in range(3):
            taken = seconds(model(inputs).sum().backward, rates)
    assert taken == (5 * 8e-3 + 4e-3 if is_hidden else 8e-3 + 5 * 40e-3)
