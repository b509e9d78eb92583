"""What a `Checkpointer` needs of the run whose state it saves and loads."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from torch import nn

from lightning_rtx._comm import Communicator
from lightning_rtx._data.elastic import ElasticData
from lightning_rtx._health import Health
from lightning_rtx._local_steps import LocalSteps
from lightning_rtx._params import ParameterStore
from lightning_rtx._step.extension import StepExtension
from lightning_rtx._step.rollback import BufferSnapshot
from lightning_rtx._step.run_state import RunState


class RunWorld(Protocol):
    """All ranks of the run."""

    @property
    def size(self) -> int | None: ...

    def comm(self) -> Communicator: ...


class RunModels(Protocol):
    """The user's models, and what is attached to them."""

    store: ParameterStore
    buffers: BufferSnapshot
    health: Health
    local_steps: LocalSteps | None

    @property
    def world(self) -> RunWorld: ...

    def __iter__(self) -> Iterator[nn.Module]: ...

    def explaining(self) -> AbstractContextManager[None]: ...

    def synchronize_workers(self, *, is_joint: bool) -> None: ...


class RunExtensions(Protocol):
    """The features that may have a state of their own."""

    def by_name(self) -> Mapping[str, StepExtension]: ...


class Run(Protocol):
    """A run's models, counters and data."""

    state: RunState
    data: ElasticData | None

    @property
    def models(self) -> RunModels: ...

    @property
    def extensions(self) -> RunExtensions: ...

    @property
    def joint_steps(self) -> int: ...
