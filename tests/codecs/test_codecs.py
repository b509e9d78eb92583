"""Every back end against the format's definition, and against each other."""

import math

import pytest
import torch

from lightning_rtx._comm import tiling
from lightning_rtx._comm.codecs.feedback import (
    Feedback,
    from_residuals,
    residual_dtype,
    to_residuals,
)
from lightning_rtx._comm.codecs.formats import BF16, CODECS, INT2, INT4, INT8
from lightning_rtx._comm.codecs.wire import EXACT, Message, Mix, Op, Tile
from tests.codecs.backends import BACKENDS, Bound, load
from tests.compare import bits, error, noise

HALVES = [torch.float16, torch.bfloat16]
DTYPES = [torch.float32, *HALVES]
SHAPES = [(128, 128), (256, 384), (130, 257), (1, 300), (300, 4), (4, 300), (3, 5, 7, 9), (1,)]

# Rounding to steps of 3 sigma / 7 errs by 0.124, and a power-of-two scale doubles that in up to
# half the columns. int8 has 127 steps for those 7. The best four levels err by 0.343, and by
# 0.365 if they keep the values' size. A short row fits them less well.
ERRORS = {"none": 0, "int8": 0.01, "int4": 0.19, "int2": 0.42, "fp16": 3e-4, "bf16": 3e-3}
LOSSY = [codec for codec in CODECS.values() if codec is not EXACT]
FORMATS = [(codec, dtype) for codec in LOSSY for dtype in DTYPES if codec.bits < 8 * dtype.itemsize]


def name_of(value):
    return str(getattr(value, "name", value))


pytestmark = pytest.mark.parametrize("kernels", BACKENDS)
lossy_codecs = pytest.mark.parametrize("codec", LOSSY, ids=name_of)
lossy_formats = pytest.mark.parametrize(("codec", "dtype"), FORMATS, ids=name_of)
all_formats = pytest.mark.parametrize(
    ("codec", "dtype"), [*FORMATS, *((EXACT, d) for d in DTYPES)], ids=name_of
)


@lossy_formats
@pytest.mark.parametrize("shape", SHAPES)
def test_a_round_trip_is_within_the_formats_error(kernels, shape, codec, dtype):
    values = noise(0, *shape, dtype=dtype)
    assert (
        error(Bound(kernels, [shape], dtype, codec).round_trip(values), values) < ERRORS[codec.name]
    )


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_exact_tiles_keep_every_bit(kernels, dtype):
    values = noise(0, 20_001, dtype=dtype)
    values[:5] = torch.tensor([math.inf, -0.0, 6e-8, 65504, 1e-40])
    found = Bound(kernels, [values.shape], dtype, EXACT).round_trip(values)
    assert bits([found]) == bits([values])


@pytest.mark.parametrize("magnitude", [1e-36, 1e-30, 1e-9, 40_000, 1e30, 5e37])
@lossy_codecs
def test_the_error_does_not_depend_on_the_magnitude(kernels, magnitude, codec):
    values = noise(0, 130, 140) * magnitude
    assert (
        error(Bound(kernels, [values.shape], codec=codec).round_trip(values), values)
        < ERRORS[codec.name]
    )


@lossy_formats
def test_the_largest_finite_values_stay_finite(kernels, codec, dtype):
    values = (noise(0, 128, 130).sign() * torch.finfo(dtype).max).to(dtype)
    assert error(Bound(kernels, [values.shape], dtype, codec).round_trip(values), values) < 0.01


@lossy_codecs
def test_a_quiet_column_or_row_survives_beside_a_loud_one(kernels, codec):
    values = noise(0, 128, 128)
    values[:, ::16] *= 1e6
    values[5] *= 1e-6
    found = Bound(kernels, [values.shape], codec=codec).round_trip(values)
    assert max(error(found[:, j], values[:, j]) for j in range(128)) < 2 * ERRORS[codec.name]
    assert error(found[5], values[5]) < 2 * ERRORS[codec.name]


@lossy_codecs
def test_zeros_stay_zero(kernels, codec):
    values = noise(0, 256, 130)
    values[:128, :128], values[200], values[:, 129], values[128:, 7] = 0, 0, 0, 0
    if codec is not INT2:  # which has no level for a single zero
        values[::3, ::5] = 0
    found = Bound(kernels, [values.shape], codec=codec).round_trip(values)
    assert not found[values == 0].any()


@lossy_formats
@pytest.mark.parametrize("poison", [math.inf, -math.inf, math.nan])
def test_a_non_finite_value_stays_so_and_spares_other_rows(kernels, poison, codec, dtype):
    values = noise(0, 130, 200, dtype=dtype)
    values[129, 199] = values[3, 4] = poison
    found = Bound(kernels, [values.shape], dtype, codec).round_trip(values)
    assert not found[129, 199].isfinite()
    assert not found[3, 4].isfinite()
    assert error(found[:128, 128:], values[:128, 128:]) < ERRORS[codec.name]
    assert error(found[4:129], values[4:129]) < ERRORS[codec.name]
    assert error(found[4:128, 4], values[4:128, 4]) < 2 * ERRORS[codec.name]


@pytest.mark.parametrize("op", [Op.ACCUMULATE, Op.FINISH])
@all_formats
def test_a_hop_adds_to_what_it_received(kernels, op, codec, dtype):
    shapes = [(3,), (128, 128), (130, 131)]  # the first puts the others at odd offsets
    bound = Bound(kernels, shapes, dtype, codec)
    theirs, mine = noise(0, bound.numel, dtype=dtype), noise(1, bound.numel, dtype=dtype)
    received = bound.encode(theirs)
    expected = (bound.decode(received).double() * 0.5 + mine.double() * 0.25) / 0.75
    data, wire = bound.run(op, mine, received, Mix(0.5, 0.25, 0.75))
    assert error(bound.decode(wire), expected) < torch.finfo(dtype).eps + ERRORS[codec.name]
    assert bits([data]) == bits([bound.decode(wire) if op is Op.FINISH else mine])


# The first puts the others at odd offsets. The last two are a convolution and a narrow matrix.
MIXED = [(3,), (128, 128), (130, 131), (40, 16, 3, 3), (24, 32)]


@pytest.mark.parametrize("op", [Op.FINISH, Op.SUM])
@all_formats
def test_an_owner_adds_all_peers_and_writes_a_copy_for_each(kernels, op, codec, dtype):
    bound = Bound(kernels, MIXED, dtype, codec)
    mine, *theirs = (noise(seed, bound.numel, dtype=dtype) for seed in range(4))
    received, mix = bound.from_peers(theirs, wire=0.25, local=0.5, divisor=1.25, place=2)
    terms = sum(bound.decode(wire).double() for wire in received)
    expected = (terms * 0.25 + mine.double() * 0.5) / 1.25
    data, wire = bound.run(op, mine, received, mix)
    assert error(data, expected) < torch.finfo(dtype).eps + ERRORS[codec.name] * (op is Op.FINISH)
    for copy in wire.split(mix.pitch) if op is Op.FINISH else ():
        assert bits([bound.decode(copy)]) == bits([data])


@pytest.mark.parametrize(
    ("codec", "dtype"),
    [(EXACT, torch.float32), (EXACT, torch.float64), (BF16, torch.float32), (INT8, torch.float32)],
    ids=name_of,
)
def test_the_sum_is_in_rank_order_at_any_owner(kernels, codec, dtype):
    """In this order the first term is lost and the last is kept. All codecs hold them exactly."""
    huge = 127 * 2.0**60
    terms = [torch.full((128 * 16,), each, dtype=dtype) for each in (127, huge, -huge, 254)]
    bound = Bound(kernels, [(128, 16)], dtype, codec)
    for place, mine in enumerate(terms):
        received, mix = bound.from_peers(terms[:place] + terms[place + 1 :], place=place)
        assert (bound.run(Op.SUM, mine, received, mix)[0] == 254).all(), place


@pytest.mark.parametrize("codec", [EXACT, INT8, INT4, INT2], ids=name_of)
def test_joined_messages_are_encoded_as_each_by_itself(kernels, codec):
    layouts = [tiling.tensor_layout(shape, codec) for shape in [*MIXED, (400, 256)]]
    messages = [Message.of(chunk, 4) for chunk in tiling.chunks(layouts, 3, 4)[::-1]]
    rooms = [-(-message.nbytes // 16) * 16 for message in messages]
    values = noise(0, sum(layout.numel for layout in layouts))
    joined = Bound(kernels, [values.shape], message=Message.joined(messages, rooms))
    for message, part in zip(messages, joined.encode(values).split(rooms), strict=True):
        assert part[: message.nbytes].equal(Bound(kernels, [], message=message).encode(values))
    assert error(joined.round_trip(values), values) <= ERRORS[codec.name]


def test_a_float64_hop_keeps_its_digits(kernels):
    bound = Bound(kernels, [(300,)], torch.float64, EXACT)
    theirs, mine = noise(0, 300).double() / 3, noise(1, 300).double() / 7
    data, _ = bound.run(Op.FINISH, mine, bound.encode(theirs), Mix(0.5, 0.25, 0.75))
    assert error(data, (theirs * 2 + mine) / 3) < 1e-15


@lossy_formats
@pytest.mark.parametrize("decoder", BACKENDS)
def test_every_decoder_gives_the_same_bits(kernels, decoder, codec, dtype):
    shapes = [(128, 128), (5,), (130, 259), (64, 64)]
    bound = Bound(kernels, shapes, dtype, codec)
    values = noise(0, bound.numel) * (noise(1, bound.numel) * 2).exp()
    values[-4096:] *= torch.finfo(dtype).tiny  # subnormal results too
    wire = bound.encode(values.to(dtype))
    assert bits([Bound(decoder, shapes, dtype, codec).decode(wire)]) == bits([bound.decode(wire)])


def test_the_bytes_are_laid_out_as_documented(kernels):
    values = torch.tensor([[127.0, -254.0, 0.0, 64.0]]).repeat(128, 1)
    wire = Bound(kernels, [values.shape]).encode(values)
    steps, columns, low, high = wire.split([512, 4, 128, 128])
    column_scales = 2.0 ** (columns.double() - 127)
    row_scales = torch.stack([low, high], 1).view(torch.bfloat16).double()
    assert column_scales[[0, 1, 3]].tolist() == [64, 128, 64]
    assert steps.view(torch.int8)[:4].tolist() == [127, -127, 0, 64]
    assert (steps.view(torch.int8).view(128, 4) * row_scales * column_scales).equal(values.double())


def test_a_kernel_touches_only_its_own_tiles(kernels):
    lanes = tiling.chunks([tiling.tensor_layout((130, 300), INT8)], 2, 4)
    bound = Bound(kernels, [(130, 300)], message=Message.of(lanes[1], 4))
    data, _ = bound.run(Op.DECODE, torch.zeros(39_000), bound.encode(torch.ones(39_000)))
    assert data.count_nonzero() == sum(tile.elements for tile in lanes[1])


@all_formats
def test_a_tile_gives_the_same_bytes_at_any_offset(kernels, codec, dtype):
    values, mix = noise(0, 128, 128, dtype=dtype).flatten(), Mix(0.5, 0.25, 0.75)
    received = Bound(kernels, [(128, 128)], dtype, codec).encode(values.flip(0))
    results = []
    for offset in (0, 3):
        message = Message.of([Tile(offset, 128, 128, 128, codec)], dtype.itemsize)
        data = torch.cat([values[:offset], values])
        data, wire = Bound(kernels, [], dtype, message=message).run(Op.FINISH, data, received, mix)
        results.append(bits([data[offset:], wire]))
    assert results[0] == results[1]


def test_a_bucket_may_pass_two_to_the_31_elements(kernels):
    backend, device = load(kernels)
    # Memory that is never touched costs nothing on the host.
    data = torch.empty(2**31 + 2**26, dtype=torch.float16, device=device)
    tiles = [Tile(2**31 + 800, 128, 128, 128, INT8), Tile(5, 2**25 + 1, 66, 100, INT8)]
    views = [data.as_strided((t.rows, t.cols), (t.stride, 1), t.offset) for t in tiles]
    message = Message.of(tiles, 2)
    kernel = backend.bind(message, data.dtype, device)
    wire = torch.zeros(message.nbytes, dtype=torch.uint8, device=device)
    for view in views:
        view.copy_(noise(0, *view.shape))
    kernel(Op.ENCODE, Mix(), data, wire, wire)
    for view in views:
        view.zero_()
    kernel(Op.DECODE, Mix(), data, wire, wire)
    assert all(error(view, noise(0, *view.shape)) < 0.01 for view in views)


def test_a_buffer_may_start_at_any_address(kernels):
    backend, device = load(kernels)
    message = Bound(kernels, [(256, 256)]).message
    kernel = backend.bind(message, torch.float32, device)
    values = noise(0, 1 + 256 * 256).to(device)
    found = torch.zeros_like(values)
    wire = torch.zeros(message.nbytes, dtype=torch.uint8, device=device)
    kernel(Op.ENCODE, Mix(), values[1:], wire, wire)
    kernel(Op.DECODE, Mix(), found[1:], wire, wire)
    assert error(found[1:], values[1:]) < 0.01
    assert found[0] == 0


@pytest.mark.parametrize("op", [Op.ENCODE, Op.ACCUMULATE, Op.FINISH, Op.SUM], ids=name_of)
@lossy_formats
def test_a_pass_adds_the_residuals_and_keeps_what_it_loses(kernels, op, codec, dtype):
    bound = Bound(kernels, [(128, 128), (33, 35), (40, 64)], dtype, codec)
    mine, *theirs = (noise(seed, bound.numel, dtype=dtype) for seed in range(3))
    peers = theirs[: 1 if op is Op.ACCUMULATE else 2]
    received, mix = bound.from_peers(peers, wire=0.25, local=0.5, divisor=0.75)
    residuals = to_residuals(noise(3, bound.numel) / 16, residual_dtype(dtype))
    exact, in_own_units = mine.double() + 8 * from_residuals(residuals).double(), 1
    if op is not Op.ENCODE:
        terms = sum(bound.decode(wire).double() for wire in received)
        exact, in_own_units = (terms * 0.25 + exact * 0.5) / 0.75, 1.5
    data, wire = bound.run(op, mine, received, mix, Feedback(residuals, 8.0, 0.125))
    eps = torch.finfo(dtype).eps
    if op is Op.SUM:
        assert error(data, exact) < eps
        assert not from_residuals(residuals).any()
        return
    sent = bound.decode(wire)
    assert error(sent, exact) < eps + ERRORS[codec.name]
    assert bits([data]) == bits([sent if op is Op.FINISH else mine])
    lost, kept = (exact - sent) * in_own_units, from_residuals(residuals).double() * 8
    precision = 0.003 if dtype == torch.float32 else 0.12
    assert (kept - lost).norm() < precision * lost.norm() + eps * exact.norm()


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_residuals_stay_finite_and_spare_exact_tiles(kernels, dtype):
    bound = Bound(kernels, [(128, 130), (1,)], dtype, INT4)
    values = noise(0, bound.numel, dtype=dtype)
    values[5] = math.inf
    residuals = to_residuals(torch.ones(bound.numel), residual_dtype(dtype))
    _, wire = bound.run(Op.ENCODE, values, feedback=Feedback(residuals, 1.0, 3e38))
    kept = from_residuals(residuals)
    assert kept.isfinite().all()
    assert not kept[:128].any()
    assert (kept[-1], bound.decode(wire)[-1]) == (1, values[-1])


@pytest.mark.parametrize("magnitude", [1e-11, 1, 1e4])
def test_a_residual_of_one_byte_has_a_wide_range(kernels, magnitude):
    bound = Bound(kernels, [(128, 128)], torch.bfloat16, INT2)
    values = (noise(0, bound.numel) * magnitude).bfloat16()
    residuals = torch.zeros(bound.numel, dtype=torch.uint8)
    _, wire = bound.run(Op.ENCODE, values, feedback=Feedback(residuals, 1.0, 1.0))
    assert error(from_residuals(residuals), values.double() - bound.decode(wire)) < 0.12


@pytest.mark.parametrize("tails", [0, 1])
def test_int2_keeps_a_gradients_size_without_feedback_and_errs_least_with_it(kernels, tails):
    values = (noise(0, 256, 200) * (noise(1, 256, 200) * tails).exp()).flatten()
    bound = Bound(kernels, [(256, 200)], codec=INT2)
    feedback = Feedback(torch.zeros(bound.numel, dtype=torch.bfloat16), 1.0, 1.0)
    plain = bound.round_trip(values)
    fitted = bound.decode(bound.run(Op.ENCODE, values, feedback=feedback)[1])
    assert plain.dot(values) / values.dot(values) == pytest.approx(1, abs=0.05 if tails else 0.01)
    assert error(fitted, values) < 0.96 * error(plain, values)


def test_int2_packs_four_values_into_a_byte_and_the_first_is_low(kernels):
    row = torch.tensor([1.0, 3.375, -1.0, -3.375, -3.375, 1.0])
    values = torch.stack([row, (4.375 - row.abs()) * row.sign()] * 64)  # so all columns are alike
    bound = Bound(kernels, [values.shape], codec=INT2)
    wire = bound.encode(values)
    assert len(wire) == 128 * 2 + 2 * 6 + 256
    assert (wire[0], wire[1] & 0xF) == (0b11_10_01_00, 0b00_11)
    assert error(bound.decode(wire), values.flatten()) < 0.01


def test_int4_packs_two_values_into_a_byte_and_the_first_is_low(kernels):
    values = torch.tensor([[7.0, -7.0, 4.0]]).repeat(128, 1)
    wire = Bound(kernels, [values.shape], codec=INT4).encode(values)
    assert (len(wire), wire[:2].tolist()) == (128 * 2 + 3 + 256, [0x97, 0x04])
