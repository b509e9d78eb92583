"""Stages 2 and 3: the whole parameters that a rank has in hand, gathered in bundles."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_rtx._config import ShardingConfig
from lightning_rtx._ring.peers import Peers
from lightning_rtx._step.gradients import own_part
from lightning_rtx._transforms.sharding.rows import Rows, Sharded
from lightning_rtx._transforms.sharding.transfer import Transfer


class Wholes:
    """Stage 2 keeps all until the next step. Stage 3 keeps the latest few, and the `lasting`."""

    def __init__(self, rows: Rows, peers: Peers, config: ShardingConfig) -> None:
        self.bundles: list[Sequence[Sharded]] = []
        self.lasting: set[int] = set()
        self.lookahead = config.param_comm_stream_num * config.enable_overlap
        self._rows, self._peers, self._config = rows, peers, config
        self._held: OrderedDict[int, dict[Sharded, Tensor]] = OrderedDict()
        self._flying: dict[int, Transfer] = {}

    def missing(self, bundle: int, direction: int) -> list[int]:
        """Of this bundle, and of those that are likely to follow it."""
        ahead = (bundle + direction * step for step in range(1 + self.lookahead))
        wanted = [each for each in ahead if 0 <= each < len(self.bundles)]
        for each in wanted:
            if each in self._held:
                self._held.move_to_end(each)
        return [each for each in wanted if each not in self._held]

    def gather(self, bundles: Iterable[int], wanted: Sequence[int]) -> None:
        """All ranks give the same `bundles`. Those that are not `wanted` here serve the others."""
        for bundle in bundles:
            is_kept = bundle in wanted or bundle in self._held or self._config.stage == 2
            self._drop(bundle)
            if is_kept and self._config.stage == 3 and bundle not in self.lasting:
                passing = [each for each in self._held if each not in self.lasting]
                for each in passing[: max(0, len(passing) - self.lookahead)]:
                    self._drop(each)
            self._start(bundle)
            if not is_kept:
                self._drop(bundle)

    def _start(self, bundle: int) -> None:
        rows, members = self._rows, self.bundles[bundle]
        with torch.inference_mode(False):  # what validation has gathered, training may use
            wholes = {
                each: torch.empty(each.shape, dtype=each.parameter.dtype, device=rows.device)
                for each in members
            }
        sources = [own_part(each.parameter) for each in members]
        targets = list(zip(*map(rows.runs, wholes.values()), strict=True))
        segment = self._config.segment_broadcast_MB
        self._held[bundle] = wholes
        self._flying[bundle] = Transfer(self._peers, sources, targets, rows.device, segment)

    def own_rows(self, whole: Tensor) -> Tensor:
        return self._rows.runs(whole)[self._peers.rank]

    def has(self, bundle: int) -> bool:
        return bundle in self._held

    def take(self, bundle: int) -> dict[Sharded, Tensor]:
        if bundle in self._flying:
            self._flying.pop(bundle).finish()
        return self._held[bundle]

    def _drop(self, bundle: int) -> None:
        if bundle in self._held:
            self.take(bundle)
            del self._held[bundle]

    def clear(self) -> None:
        for bundle in list(self._held):
            self._drop(bundle)

    def is_outdated(self, bundle: int, members: Sequence[Sharded]) -> bool:
        """Whether this rank's rows have changed since they were gathered.

        By value, since an edit through `data` leaves no other trace.
        """
        if bundle not in self._held:
            return False
        held = self.take(bundle)
        same = [(self.own_rows(held[each]) == own_part(each.parameter)).all() for each in members]
        return not torch.stack(same).all()
