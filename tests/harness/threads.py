"""See which threads the package starts, whatever it calls them."""

import _thread
import contextlib
import sys
import threading
from unittest import mock


@contextlib.contextmanager
def noting_our_threads(counts=None):
    """Give a mapping that gets the id of each such thread, with the module that has started it.

    A `Counter` that is given counts the starts of each module.
    """
    started, start, start_new = {}, threading.Thread.start, _thread.start_new_thread

    def note(ident):
        module = sys._getframe(2).f_globals.get("__name__", "")
        started.pop(ident, None)  # since the id of a thread that has ended is used again
        if module.startswith("lightning_rtx"):
            started[ident] = module
            if counts is not None:
                counts[module] += 1
        return ident

    def start_and_note(thread):
        start(thread)
        note(thread.ident)

    with (
        mock.patch.object(threading.Thread, "start", start_and_note),
        mock.patch.object(_thread, "start_new_thread", lambda *args: note(start_new(*args))),
    ):
        yield started
