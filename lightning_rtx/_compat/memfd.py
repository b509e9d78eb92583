"""Linux's files in memory, through the C library: conda builds Python without `os.memfd_create`."""

import ctypes
import os
import sys
import uuid

IS_AVAILABLE = sys.platform == "linux"
_CLOSE_ON_EXEC = 1


def create(kind: str, *, is_inherited: bool = False) -> tuple[int, str]:
    """Return the descriptor of a new file, and a name that no other has."""
    name, flags = f"{kind}-{uuid.uuid4().hex}", 0 if is_inherited else _CLOSE_ON_EXEC
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), flags)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor, name
