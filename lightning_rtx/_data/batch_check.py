"""Check the batches of a loader that stays as it is, and whose batch size cannot be trusted."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lightning_rtx._comm import Communicator
from lightning_rtx._data.planner import BatchPlan
from lightning_rtx._data.probe import Look
from lightning_rtx._errors import ElasticityConfigError


class BatchCheck:
    """With `is_unchecked`, all ranks check their first batch together."""

    def __init__(self, plan: BatchPlan, comm: Communicator, *, is_unchecked: bool) -> None:
        self._plan, self._comm, self.is_unchecked = plan, comm, is_unchecked
        self._was_misfit = self._has_warned = False

    def wrap_iterator(self, start: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        """Make one pass over a loader that has stayed as it is."""
        for index, batch in enumerate(start()):
            self.check_batch(batch, is_first=not index)
            yield batch

    def check_batch(self, batch: object, *, is_first: bool) -> None:
        """The run's first batch must fit the plan. Later, only an epoch's last may differ."""
        if self._has_warned:
            return
        look, micro = Look.of_batch(batch, reads=False), self._plan.micro_batch_size
        is_unchecked, self.is_unchecked = self.is_unchecked, False
        if is_unchecked and not all(self._comm.all_gather_object(look.holds(micro))):
            raise ElasticityConfigError(
                f"The run needs {self._plan}, but not every rank's first batch holds {micro} "
                f"samples: here its shapes are {look.shapes[:4]}. Set "
                "elasticity.samples_per_item to the size of the loader's batches."
            )
        if self._was_misfit and not is_first:
            self._has_warned = True
            warnings.warn(
                f"The global batch is not being held. The run needs {self._plan}, but a batch in "
                f"the middle of the epoch did not have {micro} samples. Give batches of one size.",
                stacklevel=1,
            )
        self._was_misfit = not look.holds(micro)
