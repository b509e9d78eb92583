"""The public face of the ring."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._comm import hook
from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._comm.engine import RingEngine
from lightning_rtx._comm.residuals import Residuals
from lightning_rtx._comm.stats import RingStats
from lightning_rtx._comm.tensors import TensorReducer
from lightning_rtx._config import RingConfig
from lightning_rtx._errors import AGREED_ERRORS, ConfigError


class Ring:
    """A compressed ring all-reduce. Every rank makes the same calls, in the same order.

    Args:
        group: With none, all ranks make a new group together. A given group is left open.
        **ring_fields: The fields of the config's `ring` section.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, **ring_fields: Any) -> None:
        config = RingConfig(**ring_fields)
        if config.bucket_mb is not None:
            raise ConfigError(
                f"bucket_mb={config.bucket_mb:g} is not allowed here, since you make DDP and its "
                "buckets. Give DistributedDataParallel bucket_cap_mb."
            )
        self._engine = RingEngine(group, config)
        self._reducer = TensorReducer(self._engine)
        self._models: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._attached = 0
        self._followers: list[Callable[[DistributedDataParallel], None]] = []

    @property
    def stats(self) -> RingStats:
        """This rank's totals so far: `bytes_sent`, `bytes_uncompressed` and `wait_seconds`."""
        return self._engine.stats

    def all_reduce(self, tensor_or_list: Tensor | Iterable[Tensor]) -> None:
        """Replace each tensor, in place, by its mean over the ranks. All get the same bits."""
        if isinstance(tensor_or_list, Tensor):
            tensor_or_list = [tensor_or_list]
        if isinstance(tensor_or_list, Mapping) or not isinstance(tensor_or_list, Iterable):
            raise ConfigError(
                f"all_reduce got a {type(tensor_or_list).__name__}. It takes a tensor or a list."
            )
        self._reducer.all_reduce(list(tensor_or_list))

    def attach(self, ddp_model: DistributedDataParallel) -> None:
        """Send the model's gradients through this ring. Call it before the first backward."""
        self._attach(ddp_model, None)

    def _attach(self, ddp_model: DistributedDataParallel, hierarchy: hook.Hierarchy | None) -> None:
        hook.attach(self._engine, ddp_model, self._attached, hierarchy)
        self._attached += 1
        self._models.add(ddp_model)
        for follower in self._followers:
            follower(ddp_model)

    def close(self) -> None:
        """Free the thread, the buffers and a group that the ring made. `stats` stays readable."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        close_after(self, error)


def link_residuals(ring: Ring, residuals: Residuals) -> None:
    ring._engine.residuals = residuals


def comm_of(ring: Ring) -> Communicator:
    return ring._engine.comm


def follow_models(ring: Ring, follower: Callable[[DistributedDataParallel], None]) -> None:
    """Call `follower` with each model that is attached, now or later."""
    ring._followers.append(follower)
    for model in ring._models:
        follower(model)


def close_after(ring: Ring, error: BaseException | None) -> None:
    """After a failure of this rank alone, close without waiting for the others.

    After one that all have agreed on, hanging up could fail a rank that has yet to read it.
    """
    ring._engine.close(orderly=error is None or isinstance(error, AGREED_ERRORS | SystemExit))


def loose_calls(ring: Ring) -> int:
    """How often the user has called `all_reduce`."""
    return ring._reducer.calls
