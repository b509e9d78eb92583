"""Where on a machine the bytes with a given digest lie. Any rank may ask, at any time."""

import contextlib
import json
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping

from lightning_rtx._params.frozen.host import Address, Segment


class Index:
    """It is itself a `Segment`, to which each process appends lines under a lock."""

    def __init__(self, lines: Segment) -> None:
        self.address, self._lines, self._read_bytes = lines.address, lines, 0
        self._places: dict[str, list[tuple[str, int]]] = defaultdict(list)
        """For each digest, the names of the segments that have held it, with its offset."""
        self._paths: dict[str, list[str]] = defaultdict(list)
        """For each segment's name, the descriptors by which processes have held it."""
        self._open = weakref.WeakValueDictionary[str, Segment]()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Enter this around a `find`, and the `publish` of what it has not found."""
        assert sys.platform != "win32"
        import fcntl

        with open(self.address.path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(self._read_bytes)
            for line in file:
                self._read_bytes += len(line)
                self._note(*json.loads(line))
            yield

    def _note(self, path: str, name: str, offsets: Mapping[str, int]) -> None:
        self._paths[name].append(path)
        for digest, offset in offsets.items():
            self._places[digest].append((name, offset))

    def publish(self, segment: Segment, offsets: Mapping[str, int]) -> None:
        self._open[segment.address.name] = segment
        line = json.dumps([*segment.address, offsets]).encode() + b"\n"
        self._read_bytes += os.pwrite(self._lines.descriptor, line, self._read_bytes)
        self._note(*segment.address, offsets)

    def find(self, digest: str) -> tuple[Segment, int] | None:
        for name, offset in self._places.get(digest, ()):
            if (segment := self._segment(name)) is not None:
                return segment, offset
        return None

    def _segment(self, name: str) -> Segment | None:
        if (segment := self._open.get(name)) is not None:
            return segment
        while self._paths[name]:
            with contextlib.suppress(OSError):  # that process has freed it since
                segment = Segment.at(Address(self._paths[name].pop(), name))
                self.publish(segment, {})
                return segment
        return None
