"""Wrap a process group: its small collectives, and errors that name a lost peer."""

import array
import contextlib
import hashlib
import json
import pickle
import re
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_rtx._comm.activity import MESSAGE, activity
from lightning_rtx._comm.cards import on_card, with_index
from lightning_rtx._comm.helper_thread import HelperThread
from lightning_rtx._comm.timeouts import START_SECONDS, duration, timeout_setting
from lightning_rtx._compat import distributed as c10d
from lightning_rtx._compat.modules import broadcast_coalesced
from lightning_rtx._config import RingConfig
from lightning_rtx._errors import AgreedRingError, RingError, plural

# Tags of our own, clear of the small numbers that other users of a shared group pick.
_GATHER_TAG, _SHUTDOWN_TAG, _UNUSED_TAG = range(0x3FFFFF00, 0x3FFFFF03)
_SHUTDOWN_SECONDS = 5.0
_STAGED_BYTES = 1 << 26
"""The most of a gathered object that passes through a card at once."""
_COALESCED_BYTES = 1 << 25
_MAGIC = b"rtx1"  # every version must send this header, or versions could not be compared
_HOST_BYTES = 64
_CPU = torch.device("cpu")
_SHARED_MEMORY_FAILURE = re.compile(r"shared memory|/dev/shm|shm\w*\.cc|cuMemHost", re.IGNORECASE)
SHARED_MEMORY_REMEDIES = (
    "In Docker, give --shm-size=4g and --cap-add=SYS_NICE. If NCCL fails although there is room, "
    "set NCCL_CUMEM_HOST_ENABLE=0. ring.algorithm: ring connects only neighbours, and needs less."
)


class Explainer(Protocol):
    """Knows the state of some ranks, and so why a transfer among them has failed."""

    comm: "Communicator"

    def explain(self, suspect: int | None) -> str | None: ...


explainers: list[Explainer] = []
"""The latest that spans a group explains its failures."""


class Communicator:
    """A process group as one of its ranks sees it. Ranks are numbered within the group.

    Args:
        timeout: Seconds to wait for a peer.
        setting: The name that errors give the timeout, if the group does not tell.
    """

    device: torch.device | None = None
    """This rank's device, if it is known. Over NCCL, small messages and objects pass through it."""
    is_aborted = False
    """The end of its group has been asked for, and must not be asked for again."""
    keeps_helper = False
    """Whether the helper thread stays between messages, until the communicator's owner ends it."""
    before_collective: Callable[[], None] | None = None
    """Waits for a thread that begins collectives on this group, since all must keep one order."""

    def __init__(self, group: dist.ProcessGroup, timeout: float, setting: str = "") -> None:
        self.group = group
        self.device = group.bound_device_id
        self.timeout = timeout
        self.timeout_setting = setting or timeout_setting(timeout, group)
        self.members = dist.get_process_group_ranks(group)
        self.size = len(self.members)
        self.rank = dist.get_rank(group)
        self.next = (self.rank + 1) % self.size
        self.previous = (self.rank - 1) % self.size
        pairs = (entry.split(":") for entry in dist.get_backend_config(group).split(","))
        self.backends: dict[str, str] = dict(pairs)
        """The backend's name for each device type."""
        self.hosts: list[str] = []
        self.is_one_machine = False
        self.helper = HelperThread()
        """It waits for gloo's transfers, since Ctrl-C cannot interrupt gloo's own wait."""

    @staticmethod
    def of(
        group: dist.ProcessGroup | None = None,
        timeout: float | None = None,
        device: torch.device | None = None,
    ) -> "Communicator":
        """Wrap the given group, or else the default one. Without either, give a `SingleRank`.

        Without a `timeout`, a wait for a rank lasts as long as the group's own.
        """
        if group is None and not (dist.is_available() and dist.is_initialized()):
            return SingleRank()
        group = group or dist.group.WORLD
        assert group is not None
        comm = Communicator(group, timeout or c10d.group_timeout(group).total_seconds())
        comm.device = device or comm.device
        return comm

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Lengthen a short timeout for the block, since start-up is slower than a step."""
        ours, groups = self.timeout, c10d.group_timeout(self.group)
        self.timeout = max(ours, START_SECONDS)
        c10d.set_group_timeout(self.group, max(groups, duration(START_SECONDS)))
        try:
            yield
        finally:
            self.timeout = ours
            c10d.set_group_timeout(self.group, groups)

    def learn_hosts(self, machine_size: int | None) -> None:
        """Gather who runs where, while the peers can still be asked. Errors name the hosts.

        `machine_size` is the number of ranks on this machine, if a launcher reports it. Without
        it, the host names tell the machines apart.
        """
        name = socket.gethostname()
        machine = (
            f"{self.members[self.rank] // machine_size}/{machine_size}" if machine_size else name
        )
        fields = (each.encode()[:_HOST_BYTES].ljust(_HOST_BYTES) for each in (name, machine))
        found = self.gather(b"".join(fields), _CPU)
        self.hosts = [each[:_HOST_BYTES].decode(errors="replace").strip() for each in found]
        self.is_one_machine = len({each[_HOST_BYTES:] for each in found}) == 1

    def end_helper(self) -> None:
        self.keeps_helper = False
        self.helper.close()

    @property
    def has_gloo(self) -> bool:
        return self.backends.get("cpu") == "gloo"

    def comm_device(self, device: torch.device = _CPU) -> torch.device:
        """The device on which a small message must lie, for work that is on `device`.

        The current card is the last resort: without `torch.cuda.set_device` all ranks have card 0.
        """
        if "cpu" in self.backends or not self.backends:
            return _CPU
        usable = (each for each in (device, self.device) if each and each.type in self.backends)
        return with_index(next(usable, torch.device(next(iter(self.backends)))))

    @contextlib.contextmanager
    def _collective(self, *, is_point_to_point: bool = False) -> Iterator[None]:
        """Count and label a collective, so that the other ranks can tell where this one is."""
        activity.count_collective(self.members)
        with activity.waiting(MESSAGE):
            if self.before_collective and not is_point_to_point:
                self.before_collective()
            yield

    @contextlib.contextmanager
    def _collective_of_objects(self) -> Iterator[None]:
        """torch sends objects through the current card."""
        with self._collective(), on_card(self.comm_device()):
            yield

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

    def wait(self, work: dist.Work, rank: int) -> None:
        """Wait for a gloo transfer. Once only: a second wait never returns."""
        try:
            work.wait(duration(self.timeout))
        except RuntimeError as error:
            raise self.lost(rank, error) from error

    @contextlib.contextmanager
    def contact(self, rank: int) -> Iterator[None]:
        """Turn a transport's error in the block into a `RingError` that names `rank`."""
        try:
            yield
        except RuntimeError as error:
            raise self.lost(rank, error) from error

    def lost(self, rank: int | None, error: RuntimeError) -> RingError:
        """Name the first cause in a transport's error, or else the peer. None stands for any."""
        if _SHARED_MEMORY_FAILURE.search(str(error)):
            return RingError(
                "NCCL cannot get the shared memory through which cards without peer-to-peer access "
                f"exchange data. {SHARED_MEMORY_REMEDIES} NCCL said: {error}"
            )
        spanning = [each for each in list(explainers) if {*self.members} <= {*each.comm.members}]
        limit = f"{self.timeout_setting} ({self.timeout:g} s)"
        suspect = None if rank is None else self.members[rank]
        if spanning and (cause := spanning[-1].explain(suspect)):
            return RingError(
                f"{cause} A rank must answer within {limit}. The transport said: {error}"
            )
        if rank is None:
            peer = "another rank"
        elif self.hosts:
            peer = f"rank {suspect} on {self.hosts[rank]}"
        else:
            peer = f"rank {suspect}"
        return RingError(
            f"Rank {self.members[self.rank]} lost contact with {peer}. "
            "That rank has failed, has lost a peer itself, has fewer batches, or did not reach the "
            f"same exchange within {limit}. Its own log may say why. The transport said: {error}"
        )

    def gather(self, payload: bytes, device: torch.device) -> list[bytes]:
        """All-gather bytes. All payloads must have one length, or gloo aborts the process."""
        if self.size == 1:
            return [payload]
        mine = torch.frombuffer(bytearray(payload), dtype=torch.uint8)
        with self._collective(is_point_to_point=self.has_gloo):
            if self.has_gloo:
                return self._gather_point_to_point(mine)
            mine = _upload(mine, self.comm_device(device))
            table = mine.new_empty(self.size, len(mine))
            with self.contact(self.previous):
                dist.all_gather(list(table), mine, self.group)
            return [row.tobytes() for row in table.cpu().numpy()]

    def _gather_point_to_point(self, mine: Tensor) -> list[bytes]:
        """Unlike gloo's all-gather, this names a missing rank and takes our timeout."""
        parts = [mine.clone() for _ in range(self.size)]
        others = [rank for rank in range(self.size) if rank != self.rank]
        works = [(self.receive(parts[rank], rank, _GATHER_TAG), rank) for rank in others]
        works += [(self.send(mine, rank, _GATHER_TAG), rank) for rank in others]

        def wait_for_all() -> None:
            for work, rank in works:
                self.wait(work, rank)

        try:
            self.helper.submit(wait_for_all).result()
        finally:
            if not self.keeps_helper:
                self.helper.close()
        return [part.numpy().tobytes() for part in parts]

    def all_gather_numbers(self, measured: Tensor, known: Sequence[float]) -> list[list[float]]:
        """All-gather a float64 tensor followed by some numbers. The host waits for the card."""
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
        table = _upload(table, device)
        table[self.rank, : len(measured)] = measured
        with activity.waiting(MESSAGE), self.contact(self.previous):
            self.all_reduce(table)
            return table.tolist()

    def all_gather_known(
        self, numbers: Sequence[float], device: torch.device = _CPU
    ) -> list[list[float]]:
        """All-gather numbers that the host knows. `device` is where this rank's work is."""
        nothing = torch.zeros(0, dtype=torch.float64, device=self.comm_device(device))
        return self.all_gather_numbers(nothing, numbers)

    def _needs_host(self, tensor: Tensor) -> bool:
        """Whether gloo would have to carry a card's tensor, which on Windows it cannot."""
        return not tensor.is_cpu and self.backends.get(tensor.device.type, "gloo") == "gloo"

    @contextlib.contextmanager
    def _staged(self, tensor: Tensor) -> Iterator[Tensor]:
        """Give the tensor for a collective in place: itself, or a host copy that is copied back."""
        if self._needs_host(tensor):
            copy = tensor.detach().cpu()
            yield copy
            tensor.detach().copy_(copy)
        else:
            yield tensor

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max"] = "sum") -> None:
        """Reduce in place, exactly, with the backend's own all-reduce."""
        if self.size > 1:
            with self._collective(), self._staged(tensor) as staged:
                dist.all_reduce(staged, getattr(dist.ReduceOp, op.upper()), self.group)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite a contiguous tensor with the first rank's."""
        if self.size > 1:
            with self._collective(), self._staged(tensor) as staged:
                dist.broadcast(staged, self.members[0], self.group)

    def share(self, tensor: Tensor, source: int, *, is_wanted: bool = True) -> None:
        """Broadcast from `source` in bounded pieces, wherever the contiguous tensor lies.

        A rank where it is not wanted gives a tensor on the meta device, and keeps nothing.
        """
        device = self.comm_device(tensor.device)
        for piece in tensor.detach().view(-1).split(_STAGED_BYTES // tensor.itemsize):
            is_in_place = is_wanted and piece.device == device
            staged = piece if is_in_place else torch.empty_like(piece, device=device)
            if self.rank == source and not is_in_place:
                staged.copy_(piece)
            if self.size > 1 and piece.numel():
                with self._collective():
                    dist.broadcast(staged.view(torch.uint8), self.members[source], self.group)
            if is_wanted and self.rank != source and not is_in_place:
                piece.copy_(staged)

    def take_first(self, tensor: Tensor) -> None:
        """Overwrite a tensor of any strides with the first rank's. Autograd sees no edit."""
        values = tensor.data.contiguous()
        self.share(values, 0)
        tensor.data.copy_(values)

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            with self._collective_of_objects():
                dist.all_gather_object(values, value, self.group)
        return values

    def gather_object(self, value: Any) -> list[Any] | None:
        """Give every rank's value on the first rank, and None on the others.

        It travels in pieces. torch's own function would hold all values on the first card at once.
        """
        if self.size == 1:
            return [value]
        is_first, device = self.rank == 0, self.comm_device()
        mine = bytearray(pickle.dumps(None if is_first else value))
        sizes = [
            int.from_bytes(each, "big") for each in self.gather(len(mine).to_bytes(8, "big"), _CPU)
        ]
        step = min(max(sizes), _STAGED_BYTES // self.size)
        piece = torch.zeros(step, dtype=torch.uint8, device=device)
        pieces = [torch.empty_like(piece) for _ in sizes] if is_first else None
        source, received = torch.frombuffer(mine, dtype=torch.uint8), [bytearray() for _ in sizes]
        for start in range(0, max(sizes), step):
            part = source[start : start + step]
            piece[: len(part)] = part
            with self._collective():
                dist.gather(piece, pieces, self.members[0], self.group)
            for theirs, size, part in zip(received, sizes, pieces or (), strict=False):
                theirs.extend(part[: max(size - start, 0)].cpu().numpy().data)
        if not is_first:
            return None
        return [value, *(pickle.loads(received.pop(1)) for _ in sizes[1:])]

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Give every rank's tensor. All must have one shape."""
        mine = tensor.cpu() if self._needs_host(tensor) else tensor
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        with self._collective(), self.contact(self.previous):
            dist.all_gather(parts, mine, self.group)
        return [part.to(tensor.device) for part in parts]

    def broadcast_object(self, value: Any, source: int) -> Any:
        box = [value]
        if self.size > 1:
            with self._collective_of_objects():
                dist.broadcast_object_list(box, self.members[source], self.group)
        return box[0]

    def barrier(self) -> None:
        if self.size > 1:
            with self._collective():
                dist.barrier(self.group)

    def require_same(
        self,
        facts: Mapping[str, Any],
        device: torch.device = _CPU,
        error: type[Exception] = AgreedRingError,
    ) -> None:
        """Raise `error` on every rank unless all give the same facts, and run the same version."""
        if self.size == 1:
            return
        version = sys.modules["lightning_rtx"].__version__
        text = json.dumps({"the lightning-rtx version": version, **facts}, default=str).encode()
        header = _MAGIC + len(text).to_bytes(8, "big") + hashlib.sha256(text).digest()
        headers = self.gather(header, device)
        if any(not other.startswith(_MAGIC) for other in headers):
            raise wrong_data("a message between the ranks arrived damaged")
        if any(other != header for other in headers):
            longest = max(int.from_bytes(other[4:12], "big") for other in headers)
            given = [json.loads(other) for other in self.gather(text.ljust(longest), device)]
            raise error(self._first_difference(given))

    def _first_difference(self, given: list[dict[str, Any]]) -> str:
        for name in dict.fromkeys(name for facts in given for name in facts):
            ranks_by_value: dict[str, list[str]] = {}
            for member, facts in zip(self.members, given, strict=True):
                ranks_by_value.setdefault(str(facts.get(name, "absent")), []).append(str(member))
            if len(ranks_by_value) > 1:
                sides = "; ".join(
                    f"{value} on {plural('rank', len(ranks))} {', '.join(ranks)}"
                    for value, ranks in ranks_by_value.items()
                )
                return f"The ranks disagree on {name}: {sides}. It must be the same on all."
        return "The ranks disagree on the order of their tensors. It must be the same on all."

    def shut_down(self) -> None:
        """Give the next rank time to read our last message, which closing a gloo group discards."""
        if self.size == 1 or not self.has_gloo:
            return
        with contextlib.suppress(RuntimeError):  # a peer that has closed needs nothing more
            heard = self.group.recv([torch.zeros(1)], self.next, _SHUTDOWN_TAG)
            said = self.group.send([torch.zeros(1)], self.previous, _SHUTDOWN_TAG)
            heard.wait(duration(_SHUTDOWN_SECONDS))
            said.wait(duration(_SHUTDOWN_SECONDS))

    def abort(self) -> None:
        """Fail every transfer of a gloo group, here and at the peers.

        gloo has no call for that, but it drops all connections when a wait times out.
        """
        if self.has_gloo:
            for rank in set(range(self.size)) - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    self.group.recv([torch.zeros(1)], rank, _UNUSED_TAG).wait(duration(0))

    def broadcast_coalesced(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite many tensors with the first rank's, in few messages."""
        if self.size > 1 and tensors:
            with self._collective(), contextlib.ExitStack() as stack:
                staged = [stack.enter_context(self._staged(tensor)) for tensor in tensors]
                broadcast_coalesced(self.group, staged, _COALESCED_BYTES)


class SingleRank(Communicator):
    """The communicator of a process that has no group. Each collective returns its input."""

    def __init__(self) -> None:
        self.members, self.size, self.backends, self.hosts = [0], 1, {}, []
        self.rank = self.next = self.previous = 0
        self.is_one_machine, self.helper = True, HelperThread()
        self.timeout, self.timeout_setting = RingConfig().timeout, "ring.timeout"

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        yield


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Put a host tensor on a device. From pinned memory, the host need not wait for a card."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def wrong_data(evidence: str) -> RingError:
    """Make the error for a link that has delivered wrong bytes."""
    return RingError(
        f"The ring's self-check failed: {evidence}. The link delivers wrong data without an error. "
        "On GeForce cards the usual cause is faulty peer-to-peer access: set NCCL_P2P_DISABLE=1."
    )
