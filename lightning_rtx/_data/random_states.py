"""Save and restore the state of random generators."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class RandomStates:
    """Holds the states of Python's and NumPy's global generators, and of any among `values`."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self._generators = [random, np.random, *(v for v in values if type(v) in _GENERATORS)]
        self._states = list(map(_state_of, self._generators))

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif generator is random or isinstance(generator, random.Random):
                generator.setstate(state)
            else:
                generator.set_state(state)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw the same numbers again, and then go on from where the generators are now."""
        now = RandomStates(self._generators)
        self.restore()
        try:
            yield
        finally:
            now.restore()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw numbers that are the same on all ranks, and leave the run's streams as they were."""
    states = RandomStates([torch.default_generator])
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        yield
    finally:
        states.restore()


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()
