"""Tiling and the schedule are pure, so these tests need no process."""

from collections import Counter
from fractions import Fraction

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs.formats import CODECS, INT8
from lightning_rtx._comm.codecs.wire import EXACT, Message, Op, Tile
from lightning_rtx._comm.schedule import schedule

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
shapes = st.lists(st.integers(0, 300), max_size=2) | st.lists(st.integers(1, 12), max_size=4)
layouts = st.lists(
    st.builds(tiling.tensor_layout, shapes, st.sampled_from(list(CODECS.values()))), max_size=5
)


@seeded
@given(layouts, st.integers(1, 8), st.sampled_from([2, 4]), st.integers(50, 40_000))
def test_messages_cover_each_element_once_and_never_expand(layouts, size, itemsize, limit):
    if any(layout.codec is not EXACT for layout in layouts):
        limit = tiling.whole_tiles(limit)
    seen = torch.zeros(sum(layout.numel for layout in layouts))
    for chunk in tiling.chunks(tiling.balance(layouts, size), size, itemsize):
        for message in tiling.cut_messages(chunk, limit, itemsize):
            assert message.nbytes <= message.raw_nbytes <= limit * itemsize
            for tile, position in zip(message.tiles, message.positions, strict=True):
                seen.as_strided((tile.rows, tile.cols), (tile.stride, 1), tile.offset).add_(1)
                assert tile.codec is not EXACT or position % itemsize == 0
    assert (seen == 1).all()


@seeded
@given(st.lists(st.integers(0, 5), min_size=2, max_size=9), st.integers(1, 8))
def test_the_schedule_gives_every_rank_the_mean(lengths, streams):
    """Plays all ranks in lockstep, with each value as exact shares of the ranks' inputs."""
    size = len(lengths)
    chunks = [[Message.of([Tile(0, 1, 1, 1, EXACT)], 4) for _ in range(n)] for n in lengths]
    messages = [message for chunk in chunks for message in chunk]
    data = [{m: Counter({rank: Fraction(1)}) for m in messages} for rank in range(size)]
    outgoing = [{} for _ in range(size)]
    for hops in zip(*(schedule(chunks, rank, streams) for rank in range(size)), strict=True):
        sent = [
            data[rank].get(hop.send) if hop.opens else outgoing[rank].pop(hop.stream, None)
            for rank, hop in enumerate(hops)
        ]
        for rank, hop in enumerate(hops):
            assert hop.receive is hops[rank - 1].send
            if hop.receive is None:
                continue
            value, mine = sent[rank - 1], data[rank][hop.receive]
            if hop.op is not Op.DECODE:
                wire, local, divisor = map(Fraction, hop.mix)
                value = {r: (value[r] * wire + mine[r] * local) / divisor for r in range(size)}
                assert sum(value.values()) <= 1  # a partial sum cannot overflow
            if hop.op is not Op.ACCUMULATE:
                data[rank][hop.receive] = value
            if hop.op is not Op.DECODE or hop.forwards:
                outgoing[rank][hop.stream] = value
    mean = dict.fromkeys(range(size), Fraction(1, size))
    assert all(value == mean for held in data for value in held.values())


def test_many_small_tensors_are_spread_over_the_ranks():
    small = [tiling.parameter_layout((64, 64), INT8)] * 100
    assert [len(chunk) for chunk in tiling.chunks(tiling.balance(small, 4), 4, 4)] == [25] * 4


def test_vectors_and_tiny_matrices_travel_exact():
    for shape in [(5000,), (1, 5000, 1), (31, 33), ()]:
        assert tiling.parameter_layout(shape, INT8).codec is EXACT
    assert tiling.parameter_layout((32, 32), INT8).codec is INT8
