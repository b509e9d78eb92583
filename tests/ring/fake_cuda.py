"""Stand-ins for CUDA streams and for NCCL, on which the CUDA executor's own code runs on CPU."""

import contextlib
import threading
from collections import deque
from datetime import timedelta

import torch
import torch.distributed as dist

_PATIENCE = timedelta(seconds=20)


class FakeCuda:
    """Keeps a log of what is queued where. It has no call that could block the host."""

    def __init__(self):
        self.log = []
        self.events_made = self.streams_made = 0
        self.is_drained = True
        self.caller = _Stream(self, "caller")
        self._local = threading.local()

    def Stream(self, device, priority):
        assert priority < 0
        self.streams_made += 1
        return _Stream(self, f"side {self.streams_made}")

    def Event(self, enable_timing):
        self.events_made += 1
        return _Event(self)

    def current_stream(self, device=None):
        return getattr(self._local, "stream", self.caller)

    def set_stream(self, stream):
        self._local.stream = stream

    def device(self, device):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._local.stream = before

    def note(self, what):
        self.log.append((self.current_stream().name, what))


class _Stream:
    def __init__(self, cuda, name):
        self.cuda, self.name = cuda, name

    def record_event(self, event=None):
        event = event or _Event(self.cuda)
        event.name = self.name
        return event

    def wait_event(self, event):
        self.cuda.log.append((self.name, f"waits for {event.name}"))

    wait_stream = wait_event


class _Event:
    def __init__(self, cuda):
        self.cuda = cuda

    def query(self):
        return self.cuda.is_drained

    def elapsed_time(self, end):
        assert self.cuda.is_drained
        return 5.0


class StrictNccl:
    """`batch_isend_irecv` and `all_to_all_single` with NCCL's rules, each at its least forgiving.

    There are no tags. Batches run one after another, and as late as possible. A send ends only
    once its receive is posted, and their sizes must match. A receive buffer is overwritten as soon
    as it is posted, and a send buffer must not change until its batch has run.
    """

    def __init__(self, cuda):
        self.cuda = cuda
        self.queue = deque()
        self.addresses = set()

    def batch_isend_irecv(self, ops):
        assert ops
        assert all(op.tag == 0 and op.tensor.numel() for op in ops)
        return [self._post(ops)]

    def all_to_all_single(self, incoming, outgoing, receives, sends, group, async_op):
        assert async_op
        members = dist.get_process_group_ranks(group)
        return self._post(
            [
                dist.P2POp(op, part, peer, group)
                for op, parts in [
                    (dist.isend, outgoing.split(sends)),
                    (dist.irecv, incoming.split(receives)),
                ]
                for peer, part in zip(members, parts, strict=True)
                if len(part)
            ]
        )

    def _post(self, ops):
        self.cuda.note("transfer")
        self.addresses |= {op.tensor.untyped_storage().data_ptr() for op in ops}
        for op in ops:
            if op.op is dist.irecv:
                op.tensor.fill_(0xFF)
        batch = _Batch(self, ops)
        self.queue.append(batch)
        return batch


class _Batch:
    def __init__(self, nccl, ops):
        self.nccl = nccl
        self.sends = [(op, op.tensor.clone()) for op in ops if op.op is dist.isend]
        self.receives = [op for op in ops if op.op is dist.irecv]

    def wait(self):
        self.nccl.cuda.note("wait")
        while self in self.nccl.queue:
            self.nccl.queue.popleft().run()

    def run(self):
        works = []
        for op in self.receives:
            works.append(dist.isend(torch.tensor([op.tensor.numel()]), op.peer, op.group, 1))
            works.append(dist.irecv(op.tensor, op.peer, op.group, 0))
        for op, as_posted in self.sends:
            room = torch.zeros(1, dtype=torch.int64)
            dist.irecv(room, op.peer, op.group, 1).wait(_PATIENCE)
            assert room == op.tensor.numel()
            assert op.tensor.equal(as_posted)
            works.append(dist.isend(op.tensor, op.peer, op.group, 0))
        for work in works:
            work.wait(_PATIENCE)
