"""Tiling and the schedule are pure, so these tests need no process."""

from collections import Counter
from fractions import Fraction

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs.formats import CODECS, INT8
from lightning_rtx._comm.codecs.wire import EXACT, Message, Op, Tile
from lightning_rtx._comm.schedule import Part, direct_schedule, ring_schedule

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
def test_the_ring_gives_every_rank_the_mean(lengths, streams):
    """Plays all ranks in lockstep, with each value as exact shares of the ranks' inputs."""
    size = len(lengths)
    chunks = [[Message.of([Tile(0, 1, 1, 1, EXACT)], 4) for _ in range(n)] for n in lengths]
    messages = [message for chunk in chunks for message in chunk]
    data = [{m: Counter({rank: Fraction(1)}) for m in messages} for rank in range(size)]
    outgoing = [{} for _ in range(size)]
    for hops in zip(*(ring_schedule(chunks, rank, streams) for rank in range(size)), strict=True):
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
                wire, local, divisor = map(Fraction, hop.mix[:3])
                value = {r: (value[r] * wire + mine[r] * local) / divisor for r in range(size)}
                assert sum(value.values()) <= 1  # a partial sum cannot overflow
            if hop.op is not Op.ACCUMULATE:
                data[rank][hop.receive] = value
            if hop.op is not Op.DECODE or hop.forwards:
                outgoing[rank][hop.stream] = value
    mean = dict.fromkeys(range(size), Fraction(1, size))
    assert all(value == mean for held in data for value in held.values())


@seeded
@given(
    st.lists(st.integers(0, 5), min_size=2, max_size=9),
    st.integers(1, 8),
    st.sampled_from(list(Part)),
)
def test_each_direct_transfer_is_matched_and_reaches_the_owners(lengths, streams, part):
    size = len(lengths)
    chunks = [
        [Message.of([Tile(100 * k + i, 1, 1, 1 + k, EXACT)], 4) for i in range(n)]
        for k, n in enumerate(lengths)
    ]
    summed, decoded = Counter(), Counter()
    schedules = [direct_schedule(chunks, rank, streams, part) for rank in range(size)]
    assert len(schedules[0]) == max(lengths) * (2 if part is Part.BOTH else 1)
    for hops in zip(*schedules, strict=True):
        for rank, hop in enumerate(hops):
            assert hop.receives == [theirs.sends[rank] for theirs in hops]
            assert hop.sends[rank] == 0
            for tile in hop.receive.tiles if hop.receive else ():
                assert all(tile in hops[peer].send.tiles for peer, _ in hop.receive_spans) or (
                    hop.op is Op.DECODE
                )
                (decoded if hop.op is Op.DECODE else summed)[rank, tile] += 1
            if hop.op is not Op.DECODE:
                wire, local, divisor, peers, place, _ = hop.mix
                assert (wire / divisor, local, peers, place) == (1 / size, wire, size - 1, rank)
    owners = {m.tiles[0]: (k - 1) % size for k, chunk in enumerate(chunks) for m in chunk}
    everywhere = [(rank, tile) for tile in owners for rank in range(size)]
    assert summed == Counter(e for e in everywhere if owners[e[1]] == e[0] and part != Part.GATHER)
    assert decoded == Counter(
        e for e in everywhere if owners[e[1]] != e[0] and part != Part.SCATTER
    )


@seeded
@given(layouts, st.integers(1, 12))
def test_an_even_cut_keeps_every_tile_in_messages_of_one_size(layouts, count):
    (chunk,) = tiling.chunks(layouts, 1, 4)
    messages = tiling.cut_evenly(chunk, count, 4)
    assert Counter(tile for message in messages for tile in message.tiles) == Counter(chunk)
    share = sum(tile.elements for tile in chunk) / count
    assert len(messages) <= count
    assert all(message.raw_nbytes / 4 < share + 128 * 128 for message in messages)


def test_many_small_tensors_are_spread_over_the_ranks():
    small = [tiling.parameter_layout((64, 64), INT8)] * 100
    assert [len(chunk) for chunk in tiling.chunks(tiling.balance(small, 4), 4, 4)] == [25] * 4


def test_vectors_and_tiny_matrices_travel_exact():
    for shape in [(5000,), (1, 5000, 1), (31, 33), ()]:
        assert tiling.parameter_layout(shape, INT8).codec is EXACT
    assert tiling.parameter_layout((32, 32), INT8).codec is INT8
