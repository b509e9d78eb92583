"""`Ring`, with which a script of plain DDP sends its gradients or any other tensors."""

from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import Self

from lightning_rtx._config import AmpConfig, RTXConfig
from lightning_rtx._errors import ConfigError
from lightning_rtx._session import Amp, ProcessGroup, RingStats, RunState, Session, World


class Ring:
    """A compressed ring all-reduce. Every rank makes the same calls, in the same order.

    Args:
        group: With none, all ranks make a new group together. A given group is left open.
        local_steps: The fields of the config's `local_steps` section, which they turn on. The
            optimizer must then be stepped by a `LossScaler` that was given this ring.
        report: The fields of the config's `report` section.
        **ring_fields: The fields of the config's `ring` section.
    """

    def __init__(
        self,
        group: ProcessGroup | None = None,
        *,
        local_steps: Mapping[str, Any] | None = None,
        report: Mapping[str, Any] | None = None,
        **ring_fields: Any,
    ) -> None:
        if isinstance(local_steps, Mapping):
            local_steps = {"enable": True, **local_steps}
        config = RTXConfig(ring=ring_fields, local_steps=local_steps, report=report)
        if config.ring.bucket_mb is not None:
            raise ConfigError(
                f"bucket_mb={config.ring.bucket_mb:g} is not allowed here, since you make DDP and "
                "its buckets. Give DistributedDataParallel bucket_cap_mb."
            )
        amp, world = Amp(AmpConfig(), "32-true"), World(None, group=group)
        self._session = Session(config, amp, world, RunState())
        self._session.open_ring()

    @property
    def stats(self) -> RingStats:
        """This rank's totals so far: `bytes_sent`, `bytes_uncompressed` and `wait_seconds`."""
        return self._session.ring_stats

    def all_reduce(self, tensor_or_list: Tensor | Iterable[Tensor]) -> None:
        """Replace each tensor, in place, by its mean over the ranks. All get the same bits."""
        if isinstance(tensor_or_list, Tensor):
            tensor_or_list = [tensor_or_list]
        if isinstance(tensor_or_list, Mapping) or not isinstance(tensor_or_list, Iterable):
            raise ConfigError(
                f"all_reduce got a {type(tensor_or_list).__name__}. It takes a tensor or a list."
            )
        self._session.all_reduce(list(tensor_or_list))

    def attach(self, ddp_model: DistributedDataParallel) -> None:
        """Send the model's gradients through this ring. Call it before the first backward."""
        self._session.attach(ddp_model)

    def synchronize_workers(self) -> None:
        """Under local steps, complete an exchange, so that all ranks hold one model.

        All ranks call this together. Without local steps it does nothing.
        """
        self._session.synchronize_workers()

    def close(self) -> None:
        """Free the threads, the buffers and a group that the ring made. `stats` stays readable."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self._session.raise_if_rank_lost(error)
        finally:
            self._session.close(error)


def ring_of(session: Session | None, latest: Ring | None) -> Ring | None:
    """Return the `Ring` that a front end shows: that of its session, or else the `latest`."""
    if session is None or not session.has_ring or (latest and latest._session is session):
        return latest
    ring = object.__new__(Ring)
    ring._session = session
    return ring
