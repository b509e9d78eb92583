"""Tell from a thread's stack what it is waiting in. That costs a training step nothing."""

import contextlib
import gc
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from typing import NamedTuple

FORWARD = "the broadcast at the start of DDP's forward"
BARRIER, COLLECTIVE, MESSAGE = "a barrier", "a collective", "a message between ranks"
EXCHANGE = "the exchange of gradients"

_OURS, _C10D = "lightning_rtx._comm.", "torch.distributed.distributed_c10d"
_DDP = "torch.nn.parallel.distributed"
_SAVE = "a save or a load"
_PURPOSES = {
    ("lightning_rtx._session.agreement", "agree"): "the agreement on a step",
    ("lightning_rtx._session.backward", "make_gradients_true"): "the agreement on a step",
    ("lightning_rtx._comm.hook", "reduce"): EXCHANGE,
    ("lightning_rtx._comm.engine", "all_reduce"): "the ring's all-reduce",
    ("lightning_rtx._comm.barrier", "meet"): _SAVE,
}
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)


_sampling = threading.Lock()


class Sample(NamedTuple):
    """Where a thread is. It holds no frame, which would keep that frame's tensors alive."""

    key: tuple[int, int]
    """It stays the same for as long as the thread stays in one call."""
    wait: str | None
    """What it waits in for other ranks, if it does."""
    is_in_step: bool
    """Whether it is in a call that the other ranks' gradients or parameters can hold up."""
    place: str
    """The innermost line that is not in an installed library, if there is one."""


def sample(thread: int, backward_thread: int | None) -> Sample | None:
    """Look at a thread of this process. Give None if it has ended.

    While it is in backward, the hooks that `backward_thread` runs for it count as its own calls.
    """
    with _no_collection():
        tops = sys._current_frames()
        if (top := tops.get(thread)) is None:
            return None
        frames = [frame for frame, _ in traceback.walk_stack(top)]
        is_in_backward = top.f_globals.get("__name__", "").startswith("torch.autograd")
        if is_in_backward and backward_thread != thread and backward_thread in tops:
            frames[:0] = [frame for frame, _ in traceback.walk_stack(tops[backward_thread])]
    calls = [(frame.f_globals.get("__name__") or "", frame.f_code.co_name) for frame in frames]
    # A backend may have Python frames of its own, below the call that waits.
    blocked = next((i for i, call in enumerate(calls) if _may_wait(*call)), 0)
    # A wait of ours may poll, so the frame that has called it stands for it.
    ours = [i for i, call in enumerate(calls) if call[0].startswith(_OURS)]
    anchor = frames[min(ours[-1] + 1, len(frames) - 1) if blocked in ours else blocked]
    own = next((f for f in frames if not f.f_code.co_filename.startswith(_LIBRARIES)), top)
    place = f"{os.path.basename(own.f_code.co_filename)}:{own.f_lineno}"
    wait = _name(calls[blocked:])
    is_in_step = is_in_backward or wait not in (None, BARRIER, COLLECTIVE, _SAVE)
    return Sample((id(anchor), anchor.f_lasti), wait, is_in_step, place)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Python 3.11 can crash if a collection lets a thread run while one of its frames is read."""
    with _sampling:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def _may_wait(module: str, function: str) -> bool:
    return module.startswith((_OURS, _C10D)) or _is_forward_broadcast(module, function)


def _is_forward_broadcast(module: str, function: str) -> bool:
    return module.startswith(_DDP) and ("broadcast" in function or "pre_forward" in function)


def _name(calls: list[tuple[str, str]]) -> str | None:
    """`calls` are modules and functions, from the innermost outwards."""
    module, function = calls[0]
    if _is_forward_broadcast(module, function):
        return FORWARD
    if module.startswith(_C10D) and "send" not in function and "recv" not in function:
        return BARRIER if "barrier" in function else COLLECTIVE
    if module.startswith(_OURS) and ".codecs" not in module:
        return next(filter(None, map(_PURPOSES.get, reversed(calls))), MESSAGE)
    return None
