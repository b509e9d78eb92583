"""A backend with the rules of torch's `ProcessGroupNCCL`, which moves its bytes over gloo.

A call returns once its bytes have moved, but its stream then counts as busy until someone waits
for it. As with NCCL, a lost peer raises nothing: the call lasts until the communicator is aborted,
or until the timeout ends the process.
"""

import os
import socket
import sys
import threading
import time
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from simcard import timing
from simcard.matching import Matcher

observers = []
"""Each is called with a backend and a batch of calls, on the stream that runs their transfer."""

_UNSUPPORTED_DTYPES = {torch.int16, torch.uint16, torch.uint32, torch.uint64}
_UNUSED_TAG = 2
_backends = weakref.WeakKeyDictionary()
_aborts = threading.local()


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """It is a gloo backend only so that a real `ProcessGroup` takes it."""

    supports_coalescing = True

    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.is_high_priority_stream = is_high_priority_stream
            self._timeout = c10d.default_pg_nccl_timeout

    def __init__(self, store, rank, size, options=None):
        self._options = options or self.Options()
        super().__init__(store, rank, size, self._options._timeout)
        self._gloo = dist.ProcessGroup(store, rank, size)
        self._gloo._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        _register_backend(self._gloo, torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self)
        self._matcher = Matcher(self._gloo)
        self._stream = self._last_end = self._batch = None
        self._collectives, self._lock, self._aborted = 0, threading.Lock(), threading.Event()
        self.aborted_with = None
        """After an abort, the backends that were aborted in the same NCCL group call."""

    @property
    def options(self):
        return self._options

    def name(self):
        return "nccl"

    def _set_default_timeout(self, timeout):
        self._options._timeout = timeout
        super()._set_default_timeout(timeout)

    def _get_sequence_number_for_group(self):
        return self._collectives

    def _group_start(self):
        _aborts.together = []

    def _group_end(self):
        del _aborts.together

    def abort(self):
        """A transfer that is under way ends without an error, and with whatever it has written."""
        self.aborted_with = getattr(_aborts, "together", [])
        self.aborted_with.append(self)
        self._aborted.set()
        for peer in set(range(self.size())) - {self.rank()}:
            try:  # gloo drops all connections when a wait times out
                unused = torch.zeros(1, device="cpu")
                self._gloo.recv([unused], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
            except RuntimeError:
                continue

    def begin_batch(self):
        self._batch = []

    def end_batch(self):
        calls, self._batch = self._batch, None
        return dist.Work.unbox(self._transfer(calls)) if calls else None

    def run(self, call):
        """Give the call's boxed `Work`."""
        self._check(call)
        if self._batch is None or not call.is_point_to_point:
            self._collectives += not call.is_point_to_point
            return self._transfer([call])
        self._batch.append(call)
        return torch.ops.simcard.work([], [], call.card)  # the batch's own stands for it

    def _check(self, call):
        if self._aborted.is_set():
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank()}.")
        # The lists of `all_gather` and its like are copied into one buffer.
        is_flattened = call.name in ("all_gather", "gather")
        for tensor in call.inputs if is_flattened else call.tensors:
            if tensor.is_sparse or not torch.ops.aten.is_non_overlapping_and_dense(tensor):
                raise ValueError("Tensors must be contiguous")
        if wrong := {tensor.dtype for tensor in call.tensors} & _UNSUPPORTED_DTYPES:
            raise TypeError(f"Input tensor data type is not supported for NCCL: {wrong.pop()}")
        if self._stream is None:
            self._stream = torch.cuda.Stream(call.card, -self._options.is_high_priority_stream)
        if call.card != self._stream.device:
            raise dist.DistBackendError(
                f"simcard: rank {self.rank()} uses one NCCL group on {self._stream.device} and "
                f"on {call.card}. It would wait for all ranks to make a second communicator."
            )

    def _transfer(self, calls):
        first, caller = calls[0], torch.cuda.current_stream(calls[0].card)
        stream = self._stream if first.is_async else caller
        stream.wait_stream(caller)
        with self._lock, torch.cuda.stream(stream):
            if self._last_end is not None:  # a communicator's transfers run in their order
                stream.wait_event(self._last_end)
            for observer in observers:
                observer(self, calls)
            self._move_bytes(calls)
            for call in calls:
                call.finish_for_nccl()
                call.note_accesses("NCCL")
            self._last_end = stream.record_event()
            if first.name == "barrier":
                stream.synchronize()
            used = [tensor for call in calls for tensor in call.tensors] if first.is_async else []
            return torch.ops.simcard.work(used, first.outputs, first.card)

    def _move_bytes(self, calls):
        timeout = self._options._timeout
        deadline = time.monotonic() + timeout.total_seconds()
        number = torch.ops.simcard.visible_cards()[calls[0].card.index]
        card = f"card {number} of {os.environ.get('NCCL_HOSTID') or socket.gethostname()}"
        try:
            ready = torch.ops.simcard.launch(calls[0].card, timing.CALL_LAUNCHES)
            timing.time_transfer(calls, self._matcher.run(calls, card, timeout, ready))
        except RuntimeError as error:
            if not _is_lost_peer(error):
                raise
            if not self._aborted.wait(deadline - time.monotonic()):
                print(
                    f"[Rank {self.rank()}] Watchdog caught collective operation timeout: "
                    f"{calls[0].name} ran for {timeout.total_seconds():g} s. The process is taken "
                    "down.",
                    file=sys.stderr,
                    flush=True,
                )
                os.abort()


def _is_lost_peer(error):
    return any(sign in str(error) for sign in ("gloo/transport", "pair closure"))


def backend_of(group):
    if group not in _backends:
        raise dist.DistBackendError("NCCL communicator was destroyed.")
    return _backends[group]


_register_backend, _abort = dist.ProcessGroup._register_backend, dist.ProcessGroup.abort


def _register_and_keep(group, device, kind, backend):
    """Without this reference, the group would keep only the C++ part of a backend."""
    if isinstance(backend, ProcessGroupNCCL):
        _backends[group] = backend
    _register_backend(group, device, kind, backend)


def _abort_nccl_too(group):
    _abort(group)
    if group in _backends:
        _backends[group].abort()


def install():
    dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._NCCL_AVAILABLE, c10d.default_pg_nccl_timeout = True, timedelta(minutes=10)
    # These would call the C++ part.
    dist.ProcessGroup._register_backend = _register_and_keep
    dist.ProcessGroup.abort = _abort_nccl_too
    dist.ProcessGroup._start_coalescing = lambda group, _: backend_of(group).begin_batch()
    dist.ProcessGroup._end_coalescing = lambda group, _: backend_of(group).end_batch()
