"""The ranks of a process group: who they are, and whether they agree."""

import array
import contextlib
import hashlib
import json
import socket
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rtx._errors import AgreedRingError, RingError

# Tags of our own, clear of the small numbers that other users of a shared group pick.
_GATHER_TAG, _GOODBYE_TAG, _UNUSED_TAG = range(0x3FFFFF00, 0x3FFFFF03)
_GOODBYE_SECONDS = 5.0
_MAGIC = b"rtx1"  # every version must send this header, or versions could not be compared
_HOST_BYTES = 64
_CPU = torch.device("cpu")


def duration(seconds: float) -> timedelta:
    return timedelta(seconds=max(seconds, 0.001))  # torch reads 0 ms as no limit


def timeout_of(group: dist.ProcessGroup) -> float:
    backend = group._get_backend(group._device_types[0])
    return backend.options._timeout.total_seconds()


class Communicator:
    """A group seen from one of its ranks. Ranks are numbered within the group."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.group = group
        self.timeout = timeout
        self.members = dist.get_process_group_ranks(group)
        self.size = len(self.members)
        self.rank = dist.get_rank(group)
        self.next = (self.rank + 1) % self.size
        self.previous = (self.rank - 1) % self.size
        pairs = (entry.split(":") for entry in dist.get_backend_config(group).split(","))
        self.backends: dict[str, str] = dict(pairs)
        """The backend's name for each device type."""
        self.hosts: list[str] = []

    @staticmethod
    def of(group: dist.ProcessGroup | None = None, timeout: float | None = None) -> "Communicator":
        """For a group, else the default one, else a process that has none.

        Without a `timeout`, a wait for a rank lasts as long as the group's own.
        """
        if group is None and not (dist.is_available() and dist.is_initialized()):
            return SingleRank()
        group = group or dist.group.WORLD
        assert group is not None
        return Communicator(group, timeout or timeout_of(group))

    def learn_hosts(self) -> None:
        """For messages, and while the peers can still be asked."""
        names = self.gather(socket.gethostname().encode()[:_HOST_BYTES].ljust(_HOST_BYTES), _CPU)
        self.hosts = [name.decode(errors="replace").strip() for name in names]

    @property
    def has_gloo(self) -> bool:
        return self.backends.get("cpu") == "gloo"

    def comm_device(self, device: torch.device) -> torch.device:
        """Where a small message must lie, for work that is on `device`."""
        if "cpu" in self.backends:
            return _CPU
        return device if device.type in self.backends else torch.device(next(iter(self.backends)))

    # These three run for every message, so they go straight to the group.
    def send(self, tensor: Tensor, rank: int, tag: int) -> dist.Work:
        try:
            return self.group.send([tensor], rank, tag)
        except RuntimeError as error:
            raise self.lost(rank, error) from error

    def receive(self, tensor: Tensor, rank: int, tag: int) -> dist.Work:
        try:
            return self.group.recv([tensor], rank, tag)
        except RuntimeError as error:
            raise self.lost(rank, error) from error

    def wait(self, work: dist.Work, rank: int, timeout: float | None = None) -> None:
        """Wait for a gloo transfer. Once only: a second wait never returns."""
        try:
            work.wait(duration(timeout or self.timeout))
        except RuntimeError as error:
            raise self.lost(rank, error) from error

    @contextlib.contextmanager
    def contact(self, rank: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise self.lost(rank, error) from error

    def lost(self, rank: int, error: RuntimeError) -> RingError:
        """Name the peer in a transport's error, which gloo does not."""
        host = f" on {self.hosts[rank]}" if self.hosts else ""
        return RingError(
            f"Rank {self.members[self.rank]} lost contact with rank {self.members[rank]}{host}. "
            "That rank has failed, has lost a peer itself, has fewer batches, or did not reach the "
            f"same exchange within ring.timeout ({self.timeout:g} s). Its own log may say why. The "
            f"transport said: {error}"
        )

    def gather(
        self, payload: bytes, device: torch.device, timeout: float | None = None
    ) -> list[bytes]:
        """Every rank's payload. All must be of one length: gloo aborts on a long message."""
        mine = torch.frombuffer(bytearray(payload), dtype=torch.uint8)
        mine = mine.to(self.comm_device(device))
        parts = [mine.clone() for _ in range(self.size)]
        if self.has_gloo:
            # Point to point, because that names a missing rank and takes our timeout.
            others = [rank for rank in range(self.size) if rank != self.rank]
            works = [(self.receive(parts[rank], rank, _GATHER_TAG), rank) for rank in others]
            works += [(self.send(mine, rank, _GATHER_TAG), rank) for rank in others]
            self._wait_all(works, timeout)
        else:
            dist.all_gather(parts, mine, self.group)
        return [part.cpu().numpy().tobytes() for part in parts]

    def all_gather_numbers(self, measured: Tensor, known: Sequence[float]) -> list[list[float]]:
        """Every rank's float64 tensor, followed by its numbers. The host waits for the card."""
        if self.size == 1:
            return [[*measured.tolist(), *known]]
        if self.has_gloo:
            # One round of messages, where gloo's own all-reduce takes two for each rank.
            row = array.array("d", [*measured.tolist(), *known]).tobytes()
            return [array.array("d", theirs).tolist() for theirs in self.gather(row, _CPU)]
        device = self.comm_device(measured.device)
        # A sum in which each rank fills only its own row: exact, and NaN stays with its sender.
        table = torch.zeros(self.size, len(measured) + len(known), dtype=torch.float64, device=_CPU)
        table[self.rank, len(measured) :] = torch.tensor(known, dtype=torch.float64, device=_CPU)
        if device.type == "cuda":
            table = table.pin_memory().to(device, non_blocking=True)
        table[self.rank, : len(measured)] = measured
        with self.contact(self.previous):
            self.all_reduce(table)
        return table.tolist()

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max"] = "sum") -> None:
        """Reduce in place, exactly, with the backend's own all-reduce."""
        if self.size > 1:
            dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()), self.group)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite a contiguous tensor with the first rank's."""
        if self.size > 1:
            dist.broadcast(tensor, self.members[0], self.group)

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def gather_object(self, value: Any) -> list[Any] | None:
        """Every rank's value on the first rank, and None on the others."""
        values = [value] * self.size if self.rank == 0 else None
        if self.size > 1:
            dist.gather_object(value, values, self.members[0], self.group)
        return values

    def broadcast_object(self, value: Any, source: int) -> Any:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, self.members[source], self.group)
        return box[0]

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self.group)

    def _wait_all(self, works: list[tuple[dist.Work, int]], timeout: float | None) -> None:
        """On a thread, since Ctrl-C cannot interrupt gloo's own wait."""
        errors: list[RingError] = []

        def wait() -> None:
            try:
                for work, rank in works:
                    self.wait(work, rank, timeout)
            except RingError as error:
                errors.append(error)

        waiter = threading.Thread(target=wait, name="rtx-gather", daemon=True)
        waiter.start()
        waiter.join()
        if errors:
            raise errors[0]

    def require_same(self, facts: Mapping[str, Any], device: torch.device = _CPU) -> None:
        """Raise on every rank unless all give the same facts, and run the same version."""
        if self.size == 1:
            return
        version = sys.modules["lightning_rtx"].__version__
        text = json.dumps({"the lightning-rtx version": version, **facts}, default=str).encode()
        header = _MAGIC + len(text).to_bytes(8) + hashlib.sha256(text).digest()
        headers = self.gather(header, device)
        if any(not other.startswith(_MAGIC) for other in headers):
            raise wrong_data("a message between the ranks arrived damaged")
        if any(other != header for other in headers):
            longest = max(int.from_bytes(other[4:12]) for other in headers)
            given = [json.loads(other) for other in self.gather(text.ljust(longest), device)]
            raise AgreedRingError(self._first_difference(given))

    def _first_difference(self, given: list[dict[str, Any]]) -> str:
        for name in dict.fromkeys(name for facts in given for name in facts):
            ranks_by_value: dict[str, list[str]] = {}
            for member, facts in zip(self.members, given, strict=True):
                ranks_by_value.setdefault(str(facts.get(name, "absent")), []).append(str(member))
            if len(ranks_by_value) > 1:
                sides = "; ".join(
                    f"{value} on rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}"
                    for value, ranks in ranks_by_value.items()
                )
                return f"The ranks disagree on {name}: {sides}. It must be the same on all."
        return "The ranks disagree on the order of their tensors. It must be the same on all."

    def shut_down(self) -> None:
        """Give the next rank time to read our last message, which closing a gloo group discards."""
        if self.size == 1 or not self.has_gloo:
            return
        with contextlib.suppress(RingError):  # a peer that has closed needs nothing more
            heard = self.receive(torch.zeros(1), self.next, _GOODBYE_TAG)
            said = self.send(torch.zeros(1), self.previous, _GOODBYE_TAG)
            self.wait(heard, self.next, _GOODBYE_SECONDS)
            self.wait(said, self.previous, _GOODBYE_SECONDS)

    def abort(self) -> None:
        """Fail every transfer of a gloo group, here and at the peers.

        gloo has no call for that, but it drops all connections when a wait times out.
        """
        if self.has_gloo:
            for rank in {self.previous, self.next} - {self.rank}:
                with contextlib.suppress(RingError):
                    self.wait(self.receive(torch.zeros(1), rank, _UNUSED_TAG), rank, 0.001)


class SingleRank(Communicator):
    """A process that has no group."""

    def __init__(self) -> None:
        self.members, self.size, self.backends = [0], 1, {}
        self.rank = self.next = self.previous = 0


def wrong_data(evidence: str) -> RingError:
    return RingError(
        f"The ring's self-check failed: {evidence}. The link delivers wrong data without an error. "
        "On GeForce cards the usual cause is faulty peer-to-peer access: set NCCL_P2P_DISABLE=1."
    )
