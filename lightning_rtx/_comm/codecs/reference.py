"""Kernels in plain torch. They run every codec anywhere, and the others are tested against them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rtx._comm.codecs.feedback import Feedback, from_residuals, to_residuals
from lightning_rtx._comm.codecs.formats import LossyCodec
from lightning_rtx._comm.codecs.protocols import Kernel
from lightning_rtx._comm.codecs.wire import Codec, Message, Mix, Op, Tile


class _View(NamedTuple):
    """The arguments of `as_strided`, counted from the start of a flat buffer."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, int(flat.storage_offset()) + self.start)


class _Region:
    """Reaches blocks of one shape in a buffer, through a few strided views.

    Index tensors would do the same, but must be copied to the card, and torch's deterministic mode
    writes through them only after making the whole source contiguous.
    """

    def __init__(
        self, starts: Iterable[int], shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> None:
        self._shape = shape
        # Tiles join into rows of tiles, and then those rows join into a matrix.
        self._views = _stack(_stack([_View(start, shape, strides) for start in starts]))

    def read(self, flat: Tensor) -> Tensor:
        """Copy the blocks, and stack them along a new first dimension."""
        return torch.cat([view.of(flat).reshape(-1, *self._shape) for view in self._views])

    def write(self, flat: Tensor, blocks: Tensor) -> None:
        parts = blocks.flatten().split([math.prod(view.shape) for view in self._views])
        for view, part in zip(self._views, parts, strict=True):
            view.of(flat).copy_(part.view(view.shape))


def _stack(views: list[_View]) -> list[_View]:
    """Join each run of like views at equal distances into one view with another dimension."""
    stacked: list[_View] = []
    for view in views:
        if stacked and (stacked[-1].shape[1:], stacked[-1].strides[1:]) == view[1:]:
            start, (count, *_), (step, *_) = stacked[-1]
            step = view.start - start if count == 1 else step
            if step > 0 and view.start == start + count * step:
                stacked[-1] = _View(start, (count + 1, *view.shape), (step, *view.strides))
                continue
        stacked.append(_View(view.start, (1, *view.shape), (1, *view.strides)))
    return stacked


@dataclass(frozen=True)
class _Batch:
    """Tiles of one shape and codec, which are handled as one tensor."""

    tile: Tile
    values: _Region
    wire: _Region


class TorchKernels:
    """Runs a message through its codec's own `encode` and `decode`."""

    name = "torch"

    def supports(self, codec: Codec) -> bool:
        return True

    def bind(self, message: Message, dtype: torch.dtype, device: torch.device) -> Kernel:
        places = defaultdict(list)
        for tile, position in zip(message.tiles, message.positions, strict=True):
            places[tile._replace(offset=0)].append((tile.offset, position))
        batches = [
            _Batch(
                tile,
                _Region((offset for offset, _ in at), (tile.rows, tile.cols), (tile.stride, 1)),
                _Region((position for _, position in at), (tile.nbytes(dtype.itemsize),), (1,)),
            )
            for tile, at in places.items()
        ]
        return partial(_run, batches)


def _run(
    batches: list[_Batch],
    op: Op,
    mix: Mix,
    data: Tensor,
    source: Tensor,
    target: Tensor,
    feedback: Feedback | None = None,
) -> None:
    for batch in batches:
        is_lossy = batch.tile.codec.is_lossy
        _run_batch(batch, op, mix, data, source, target, feedback if is_lossy else None)


def _run_batch(
    batch: _Batch,
    op: Op,
    mix: Mix,
    data: Tensor,
    source: Tensor,
    target: Tensor,
    feedback: Feedback | None,
) -> None:
    tile = batch.tile
    wide = (
        torch.promote_types(data.dtype, torch.float32) if data.is_floating_point() else data.dtype
    )

    def decoded(wire: Tensor, peer: int = 0) -> Tensor:
        return _decode(batch.wire.read(wire[peer * mix.pitch :]), tile, data.dtype)

    if op is Op.DECODE:
        batch.values.write(data, decoded(source))
        return
    values = batch.values.read(data).to(wide)
    if feedback:
        values += from_residuals(batch.values.read(feedback.residuals)).to(wide) * feedback.read
    if op is not Op.ENCODE:
        own, values = values * mix.local, torch.full_like(values, -0.0)
        for term in range(mix.peers + 1):
            peer = term - (term > mix.place)
            values += own if term == mix.place else decoded(source, peer).to(wide) * mix.wire
        values /= mix.divisor
    sent = values
    if op is not Op.SUM:
        encoded = _encode(values, tile, data.dtype, has_feedback=bool(feedback))
        for peer in range(mix.peers):
            batch.wire.write(target[peer * mix.pitch :], encoded)
        if feedback or op is Op.FINISH:
            sent = _decode(encoded, tile, data.dtype)
    if op in (Op.FINISH, Op.SUM):
        batch.values.write(data, sent)
    if feedback:
        errors = (values - sent) * feedback.of_error(op, mix)
        batch.values.write(feedback.residuals, to_residuals(errors, feedback.residuals.dtype))


def _encode(values: Tensor, tile: Tile, dtype: torch.dtype, *, has_feedback: bool) -> Tensor:
    if isinstance(tile.codec, LossyCodec):
        return tile.codec.encode(values, has_feedback=has_feedback)
    return values.to(dtype).flatten(1).contiguous().view(torch.uint8)


def _decode(encoded: Tensor, tile: Tile, dtype: torch.dtype) -> Tensor:
    if isinstance(tile.codec, LossyCodec):
        return tile.codec.decode(encoded, tile.rows, tile.cols, dtype)
    return encoded.view(dtype).view(-1, tile.rows, tile.cols)
