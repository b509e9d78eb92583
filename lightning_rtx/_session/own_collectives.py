"""Refuse, before it begins, a collective of the script's own that elasticity would break.

With shares, the ranks' tensors may differ in size, and the transport would abort the process. With
`recover_oom`, a rank that has run out of memory would never come.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_rtx._comm import Communicator, ProcessGroup, activity
from lightning_rtx._comm.activity import ring_groups
from lightning_rtx._compat.distributed import wrap_collectives
from lightning_rtx._compat.modules import tensors_in
from lightning_rtx._data.elastic import ElasticData
from lightning_rtx._errors import ElasticityConfigError

GATHERING = "a forward or a loss that gathers from the other ranks"
_ROW_FOR_EACH = (
    "elasticity.shares cannot be used with a step that gathers a row for each sample, since the "
    "ranks {}. Set it to null, or use accelerator.gather, which takes any lengths."
)
_watching: list["OwnCollectives"] = []
"""That of the latest run. It is held strongly, since all ranks must stop watching together."""


class _Gather(NamedTuple):
    """What a rank is about to give to a gather, and how many values it has room for."""

    shapes: list[list[int]]
    given: int
    room: int
    has_row_for_each: bool


class RefusedCollectiveError(ElasticityConfigError):
    """The `Runner` catches it, and tells the ranks that have run out of memory on their way."""


def oom_refusal(cause: str) -> ElasticityConfigError:
    return ElasticityConfigError(
        f"elasticity.recover_oom cannot be used with {cause}: the other ranks would wait there for "
        "one that has run out of memory. Turn it off."
    )


class OwnCollectives:
    """Sees each collective that Python begins, from its construction until `close`."""

    def __init__(self, data: ElasticData) -> None:
        self.is_in_part = False
        """Whether the `Runner` is calling the front end, and would catch a lack of memory."""
        self._config, self._data = data.config, weakref.ref(data)
        self._has_run_forward = False
        self._first_samples = 0
        """During the run's first training forward, the samples that it has."""
        _install()
        _watching[:] = [self]

    def close(self) -> None:
        if self in _watching:
            _watching.clear()

    def begin_forward(self) -> None:
        data = self._data()
        if data is not None and not self._has_run_forward:
            self._first_samples = data.first_micro_batch_size

    def end_forward(self) -> None:
        self._has_run_forward, self._first_samples = True, 0

    def before_any(self) -> None:
        if self.is_in_part and self._config.recover_oom and not self._has_run_forward:
            raise RefusedCollectiveError(*oom_refusal(GATHERING).args)

    def before_gather(
        self, group: ProcessGroup, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> None:
        """All ranks of the group compare what they are about to gather."""
        if not self._config.shares:
            return
        samples = self._first_samples
        mine = _Gather(
            [list(tensor.shape) for tensor in inputs],
            sum(tensor.numel() for tensor in inputs),
            sum(tensor.numel() for tensor in outputs),
            samples > 1
            and any(t.is_floating_point() and t.shape[:1] == (samples,) for t in inputs),
        )
        found = Communicator.of(group).all_gather_object(mine)
        if any(each.room not in (0, sum(other.given for other in found)) for each in found):
            shapes = " and ".join(str(each.shapes[0]) for each in found)
            raise ElasticityConfigError(_ROW_FOR_EACH.format(f"have the shapes {shapes}"))
        # Automatic shares start even, so the shapes would differ only after some steps.
        if self._config.shares == "auto" and all(each.has_row_for_each for each in found):
            raise ElasticityConfigError(_ROW_FOR_EACH.format("will have unequal numbers of them"))


@functools.cache
def _install() -> None:
    wrap_collectives(_before)


def _before(name: str, group: ProcessGroup, arguments: Sequence[Any]) -> None:
    if not _watching or activity.is_in_wait or group in ring_groups or group.size() == 1:
        return
    _watching[0].before_any()
    if "gather" in name:
        _watching[0].before_gather(group, tensors_in(arguments[:1]), tensors_in(arguments[1:2]))
