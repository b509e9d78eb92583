import math
import zlib
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lightning_rtx as rtx
from lightning_rtx._comm import engine
from tests.codecs.backends import NEEDS_INTERPRETER, load
from tests.compare import assert_same_on_all_ranks, bits, error, gathered, noise, true_mean
from tests.ring import ALGORITHMS, each_algorithm

SHAPES = [(), (1,), (0,), (3, 0), (7,), (1000,), (129, 131), (300, 4), (4, 3, 50, 9), (70_001,)]


def sample(rank, shape, dtype=torch.float32, magnitude=1.0):
    return (noise(rank, *shape) * magnitude).to(dtype)


@pytest.mark.ranks(1, 2, 3, 4, 8)
def test_the_exact_ring_gives_the_float64_mean(rank, device):
    for algorithm, shapes in product(ALGORITHMS, [SHAPES, [(1,)], [(10_000_000,)]]):
        with rtx.Ring(compression="none", algorithm=algorithm) as ring:
            ring.all_reduce([])
            tensors = [sample(rank, shape).to(device) for shape in shapes]
            ring.all_reduce(tensors)
            assert len(set(gathered(zlib.crc32(b"".join(bits(tensors)))))) == 1
            for tensor, shape in zip(tensors, shapes, strict=True) if rank == 0 else ():
                expected = true_mean(partial(sample, shape=shape))
                torch.testing.assert_close(tensor.cpu().double(), expected, atol=1e-6, rtol=0)


@pytest.mark.ranks(2, 3, 4)
@each_algorithm
def test_int8_is_within_two_percent_at_any_magnitude(rank, device, algorithm):
    shapes = [(256, 384), (129, 131), (300, 4), (4, 300), (4, 3, 50, 9), (70_001,), (7,), (1,)]
    with rtx.Ring(algorithm=algorithm) as ring:
        for magnitude in [1e-30, 1e-9, 1.0, 40_000.0, 1e30]:
            tensors = [sample(rank, shape, magnitude=magnitude).to(device) for shape in shapes]
            ring.all_reduce(tensors)
            for tensor, shape in zip(tensors, shapes, strict=True):
                expected = true_mean(partial(sample, shape=shape, magnitude=magnitude))
                assert error(tensor, expected) < 0.02, (shape, magnitude)
            assert_same_on_all_ranks(tensors)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize(
    ("compression", "tolerance", "ratio"),
    [("int4", 0.3, 7.5), ("fp16", 1e-3, 1.97), ("bf16", 6e-3, 2)],
)
@each_algorithm
def test_the_other_codecs_neither_overflow_nor_flush(
    rank, device, compression, tolerance, ratio, algorithm
):
    def make(rank):  # the columns' magnitudes run from 1e-30 to 1e30
        return sample(rank, (256, 384)) * torch.logspace(-30, 30, 384)

    tensor, halves = make(rank).to(device), sample(rank, (256, 384), torch.bfloat16).to(device)
    with rtx.Ring(compression=compression, algorithm=algorithm) as ring:
        ring.all_reduce(tensor)
        assert ring.stats.compression_ratio >= ratio
        before = ring.stats
        ring.all_reduce(halves)
        assert (ring.stats - before).compression_ratio >= 1
    assert max(map(error, tensor.T, true_mean(make).T)) < tolerance * 1.3
    assert_same_on_all_ranks([tensor, halves])


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("compression", ["none", "int8"])
@each_algorithm
def test_one_call_takes_every_dtype(rank, device, compression, algorithm):
    dtypes = [torch.float16, torch.float64, torch.bfloat16, torch.float32]
    tensors = [sample(rank, (130, 140), dtype).to(device) for dtype in dtypes]
    large = torch.full((130, 140), 60_000.0, dtype=torch.float16, device=device)
    pairs = torch.view_as_complex(sample(rank, (130, 70, 2))).to(device)
    with rtx.Ring(compression=compression, algorithm=algorithm) as ring:
        ring.all_reduce([*tensors, large, pairs])
    for tensor, dtype in zip(tensors, dtypes, strict=True):
        lossy = compression == "int8" and dtype != torch.float64
        expected = true_mean(partial(sample, shape=(130, 140), dtype=dtype))
        assert error(tensor, expected) < (0.02 if lossy else torch.finfo(dtype).eps)
    assert error(large, torch.full(large.shape, 60_000.0)) < 0.01  # the sum overflows fp16
    assert error(torch.view_as_real(pairs), true_mean(partial(sample, shape=(130, 70, 2)))) < 0.02
    assert_same_on_all_ranks([*tensors, large])


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("compression", ["none", "int8", "int4", "fp16", "bf16"])
@each_algorithm
def test_zeros_stay_zero_and_a_non_finite_value_reaches_all(
    rank, world_size, device, compression, algorithm
):
    with rtx.Ring(compression=compression, algorithm=algorithm) as ring:
        for culprit in range(world_size):
            for poison in [math.inf, math.nan]:
                tensor, zeros = sample(rank, (300, 300)).to(device), torch.zeros(999, device=device)
                tensor[:, 5] = tensor[9] = 0
                if rank == culprit:
                    tensor[299, 200] = poison
                ring.all_reduce([tensor, zeros])
                assert not tensor[299, 200].isfinite()
                assert not torch.cat([zeros, tensor[:, 5], tensor[9]]).any()


@pytest.mark.ranks(2)
def test_a_strided_view_is_averaged_and_its_gaps_are_kept(rank, device):
    base = sample(rank, (200, 400)).to(device)
    transposed = sample(rank, (150, 140)).to(device)
    transposed = transposed.t().contiguous().t() if rank else transposed
    with rtx.Ring() as ring:
        ring.all_reduce([base[:, ::2], transposed])
    assert error(base[:, ::2], true_mean(partial(sample, shape=(200, 400)))[:, ::2]) < 0.02
    assert base[:, 1::2].cpu().equal(sample(rank, (200, 400))[:, 1::2])
    assert error(transposed, true_mean(partial(sample, shape=(150, 140)))) < 0.02


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("compression", "sizes"),
    [("none", [512, 1000, 4096]), ("int8", [1, 3 * 128 * 128, 64 * 128 * 128]), ("int4", [1])],
)
@each_algorithm
def test_speed_settings_give_the_same_bits(rank, device, compression, sizes, algorithm):
    def result(**fields):
        tensors = [sample(rank, shape).to(device) for shape in [(500, 300), (40_000,), (5,)]]
        with rtx.Ring(compression=compression, algorithm=algorithm, **fields) as ring:
            ring.all_reduce(tensors)
        return bits(tensors)

    expected = result()
    for size in sizes:
        for streams in (1, 2, 4, 8):
            assert result(buffer_size=size, streams=streams) == expected, (size, streams)


@pytest.mark.ranks(4)
def test_a_given_group_is_used_and_left_open(rank, device):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    tensor = torch.full((200, 200), float(rank), device=device)
    with rtx.Ring(group, compression="none") as ring:
        ring.all_reduce(tensor)
    dist.all_reduce(tensor, group=group)
    assert (tensor == 2 * (1 + rank % 2)).all()


@pytest.mark.ranks(2, 4)
@each_algorithm
def test_stats_count_the_bytes_of_the_format(world_size, device, algorithm):
    hops = 2 * (world_size - 1)
    with rtx.Ring(algorithm=algorithm) as ring:
        assert ring.stats.bytes_sent == 0
        for _ in range(2):
            ring.all_reduce(torch.ones(128 * world_size, 128, device=device))
    assert ring.stats.bytes_sent == 2 * hops * (128 * 128 + 3 * 128)
    assert ring.stats.bytes_uncompressed == 2 * hops * 128 * 128 * 4
    assert ring.stats.wait_seconds > 0


@pytest.mark.ranks(2)
def test_bad_input_is_refused_and_the_ring_stays_usable(rank, device):
    with rtx.Ring() as ring:
        tensor = torch.full((3,), float(rank), device=device)
        for bad in [tensor.long(), [tensor, None], {"a": tensor}, 3.0]:
            with pytest.raises(rtx.ConfigError, match="all_reduce"):
                ring.all_reduce(bad)
        ring.all_reduce(tensor)
        assert error(tensor, torch.full((3,), 0.5)) < 0.01
    with pytest.raises(rtx.RingError, match="closed"):
        ring.all_reduce(tensor)


def test_a_ring_needs_a_process_group():
    with pytest.raises(rtx.RingError, match="init_process_group"):
        rtx.Ring()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["torch", pytest.param("Triton", marks=NEEDS_INTERPRETER)])
def test_the_cards_codecs_give_the_mean(rank, name):
    with (
        mock.patch.object(engine, "kernels_for", return_value=load(name)[0]),
        rtx.Ring() as ring,
    ):
        ring.all_reduce(found := noise(rank, 300, 260))
    assert error(found, true_mean(lambda r: noise(r, 300, 260))) < 0.02
    assert_same_on_all_ranks([found])
