"""Fill in `torch.cuda`, whose bindings a CPU build lacks, through `torch.accelerator`."""

import collections
import os
import uuid
from dataclasses import dataclass

import torch
from torch import accelerator

_ops = torch.ops.simcard
_CUDA = 1
"""The number of that device type."""
_ALREADY_REGISTERED = 712


@dataclass
class Properties:
    uuid: uuid.UUID
    total_memory: int = int(float(os.environ["SIMCARD_GIB"]) * 2**30)
    name: str = "Simulated card"
    major: int = 8
    minor: int = 9
    multi_processor_count: int = 128
    max_threads_per_multi_processor: int = 1536
    warp_size: int = 32


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", _index(device)), priority=priority)

    @property
    def priority(self):
        """The pool of streams with high priority comes after the default and 32 others."""
        return -1 if self.stream_id > 32 else 0

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class _AnyEvent(type):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch.Event)


class Event(metaclass=_AnyEvent):
    """It gives a `torch.Event`, whose `elapsed_time` would refuse a subclass."""

    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return torch.Event("cuda", enable_timing=enable_timing)


def _index(device=None):
    return torch.cuda._get_device_index(device, optional=True)


def device_count():
    return len(_ops.visible_cards())


def is_available():
    return device_count() > 0


def is_initialized():
    return any(map(_ops.has_context, range(device_count())))


def current_device():
    return accelerator.current_device_index()


def set_device(device):
    if (index := _index(device)) >= 0:
        accelerator.set_device_index(index)


def _exchange_device(index):
    if index < 0:
        return -1
    before = current_device()
    set_device(index)
    return before


def get_device_properties(device=None):
    if not 0 <= (index := _index(device)) < device_count():
        raise AssertionError("Invalid device id")
    return Properties(uuid.UUID(int=_ops.visible_cards()[index]))


def current_stream(device=None):
    found = accelerator.current_stream(_index(device))
    return Stream(stream_id=found.stream_id, device_index=found.device_index, device_type=_CUDA)


def default_stream(device=None):
    return Stream(stream_id=0, device_index=_index(device), device_type=_CUDA)


def set_stream(stream):
    if stream is not None:
        accelerator.set_stream(stream)


def synchronize(device=None):
    accelerator.synchronize(_index(device))


def set_sync_debug_mode(debug_mode):
    _ops.forbid_host_waits(debug_mode in (2, "error"))


def memory_stats(device=None):
    return collections.defaultdict(int, accelerator.memory_stats(_index(device)))


def reset_peak_memory_stats(device=None):
    accelerator.reset_peak_memory_stats(_index(device))


def mem_get_info(device=None):
    return accelerator.get_memory_info(_index(device))


def set_per_process_memory_fraction(fraction, device=None):
    _ops.limit_memory(_index(device), fraction)


def get_per_process_memory_fraction(device=None):
    return _ops.memory_limit(_index(device))


class _Runtime:
    """Copies from registered memory run as those from ordinary memory, which need no wait."""

    def __init__(self):
        self.registered = {}

    def cudaHostRegister(self, address, nbytes, _flags):
        if any(at < address + nbytes and address < at + n for at, n in self.registered.items()):
            return _ALREADY_REGISTERED
        self.registered[address] = nbytes
        return 0

    def cudaHostUnregister(self, address):
        del self.registered[address]
        return 0


def _lazy_call(function, **_):
    function()


def _returning(value):
    return lambda *_, **__: value


_REPLACEMENTS = {
    each.__name__: each
    for each in [
        Event,
        Stream,
        _exchange_device,
        _lazy_call,
        current_device,
        current_stream,
        default_stream,
        device_count,
        get_device_properties,
        get_per_process_memory_fraction,
        is_available,
        is_initialized,
        mem_get_info,
        memory_stats,
        reset_peak_memory_stats,
        set_device,
        set_per_process_memory_fraction,
        set_stream,
        set_sync_debug_mode,
        synchronize,
    ]
} | {
    "_maybe_exchange_device": lambda index: _exchange_device(index),  # dynamo wants two functions
    "reset_max_memory_allocated": reset_peak_memory_stats,
    "cudart": _returning(_Runtime()),
    "_lazy_init": _returning(None),
    "empty_cache": _returning(None),
    "ipc_collect": _returning(None),
    "is_bf16_supported": _returning(True),
    "is_current_stream_capturing": _returning(False),
    "can_device_access_peer": _returning(False),  # as between GeForce cards
}


def _new_storage(cls, *args, device=None, **kwargs):
    if device is None:
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    if torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, device=device, **kwargs)
    return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(storage, nbytes):
    if not storage.is_cuda:
        return torch._C.StorageBase.resize_(storage, nbytes)
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    _ops.resize_storage(as_bytes, nbytes)
    return storage


def install():
    cuda = torch.cuda
    # Its submodules have imported some of these by name.
    for module in (cuda, cuda.memory, cuda.random, cuda.graphs, cuda.streams):
        for name in _REPLACEMENTS.keys() & vars(module).keys():
            setattr(module, name, _REPLACEMENTS[name])
    cards = range(int(os.environ["SIMCARD_CARDS"]))
    cuda.default_generators = tuple(map(_ops.default_generator, cards))
    cuda._initialized = True  # or activation checkpointing would not keep a card's random state
    cuda.nccl.version = _returning((2, 29, 7))
    torch.UntypedStorage.__new__ = _new_storage
    torch.UntypedStorage.resize_ = _resize_storage
    torch._C._cuda_getCurrentRawStream = _returning(0)  # which bitsandbytes reads as it is imported
