"""The training loader that the Trainer and Fabric get under elasticity."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning_rtx._session import ElasticData, IteratorWrapper


class WrappedLoader:
    """Stands for a loader, each pass over which goes through `wrap_iterator`."""

    def __init__(
        self, loader: Any, wrap_iterator: IteratorWrapper, length: Callable[[], int] | None = None
    ) -> None:
        vars(self).update(vars(loader))  # where Fabric's own wrapper looks for attributes
        self._loader, self._wrap_iterator = loader, wrap_iterator
        self._length = length or functools.partial(len, loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return self._length()

    def __iter__(self) -> Iterator[Any]:
        return self._wrap_iterator(functools.partial(iter, self._loader))


def keeping_place(loader: Any, data: ElasticData) -> Any:
    """Keep the place in a loader that has stayed as it is, if it has a state."""
    wrapper = data.stream_wrapper(loader, getattr(loader, "dataset", None))
    return WrappedLoader(loader, wrapper) if wrapper else loader
