"""Stage 3 for quantised weights: their bytes are cut among the cards, whatever their format."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from lightning_rtx._params.frozen.models import storages_of
from lightning_rtx._params.frozen.storage import OffloadedStorage
from lightning_rtx._params.frozen.tensor import storage_of
from lightning_rtx._params.frozen.uploader import uploader_of
from lightning_rtx._params.shard import ShardGroup
from lightning_rtx._params.sharded_tensor import (
    ShardedTensor,
    UnshardedParameter,
    become_sharded,
    shard_of,
)

_WORD = torch.int64


def cut(parameters: Iterable[Tensor], group: ShardGroup) -> dict[Tensor, list[Tensor]]:
    """Return for each parameter some sharded ones of integers, which hold its storages' bytes."""
    return {
        parameter: [_cut(each, group) for each in storages_of(parameter) if each.host is not None]
        for parameter in parameters
    }


def _cut(storage: OffloadedStorage, group: ShardGroup) -> Tensor:
    uploader = uploader_of(storage.device)
    values = uploader.on_host(storage).values
    padded = nn.functional.pad(values, (0, -len(values) % _WORD.itemsize))
    words = nn.Parameter(padded.view(_WORD), requires_grad=False)
    shard = group.cut(words)
    shard.rows = shard.rows.to(storage.device)
    become_sharded(words, shard)
    storage.fill = partial(_gather, words)
    uploader.replace(storage, None)
    return words


def _gather(words: Tensor, card: Tensor) -> None:
    if isinstance(words, ShardedTensor | UnshardedParameter):  # until the run ends
        shard = shard_of(words)
        held = shard.owner.fetch(shard) if shard.owner else None
        words = shard.whole(card.device) if held is None else held
    card.copy_(words.view(torch.uint8)[: len(card)])


def is_cut(tensor: Tensor) -> bool:
    storage = storage_of(tensor)
    return storage is not None and storage.host is None and not storage.stays
