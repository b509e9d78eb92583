"""Pair each rank's operations with its peers', by their order alone, as NCCL does.

NCCL has no tags, and checks nothing: operations that do not fit hang, or deliver wrong bytes. Here
two ranks first tell each other what they are about to do, so that both can raise.
"""

import collections
import json
from typing import NamedTuple

import torch

from simcard.calls import Call

_TAG, _NOTICE_BYTES = 1, 2048


class MismatchError(torch.distributed.DistBackendError):
    """Two ranks have issued operations that do not fit each other."""


class _Entry(NamedTuple):
    """One call, as far as it concerns one peer."""

    call: Call
    text: str
    counterpart: str
    """What the peer must announce."""


class Matcher:
    """Runs the batches of one communicator over a gloo group."""

    def __init__(self, gloo):
        self._gloo = gloo
        self._theirs = collections.defaultdict(list)
        """For each peer, the operations of its latest batch that none of ours has met yet."""

    def run(self, calls, card, timeout, ready):
        """Start each call once its peers are ready for it, and wait until all have ended.

        `card` names this rank's card in a way that no other card shares. `ready` is the modelled
        time at which it could begin. Returns that at which its peers can too. A collective moves no
        bytes if any rank gives it a hollow tensor.
        """
        self._start, self._is_hollow = ready, any(call.is_hollow for call in calls)
        mine = collections.defaultdict(list)
        for call in calls:
            for peer in call.peers:
                mine[peer].append(_Entry(call, *call.describe(peer)))
        notices = [self._announce(peer, entries, card, ready) for peer, entries in mine.items()]
        waiting_for = {call: len(call.peers) for call in calls}
        works = [call.start_on_host(self._gloo) for call in calls if not call.peers]
        # Every peer is heard before any error is raised, so that each of them raises too.
        errors = []
        for peer, entries in mine.items():
            try:
                while entries:
                    self._listen(peer, card, timeout)
                    call = self._take_match(peer, entries)
                    waiting_for[call] -= 1
                    if not waiting_for[call] and (call.is_point_to_point or not self._is_hollow):
                        works.append(call.start_on_host(self._gloo))
            except MismatchError as error:
                errors.append(error)
        for notice in notices:
            notice.wait(timeout)
        if errors:
            raise errors[0]
        for work in works:
            work.wait(timeout)
        return self._start

    def _announce(self, peer, entries, card, ready):
        texts = [entry.text for entry in entries]
        notice = json.dumps([card, ready, self._is_hollow, texts]).encode()
        if len(notice) > _NOTICE_BYTES:
            raise NotImplementedError("simcard: a batch has too many operations for one peer.")
        padded = bytearray(notice.ljust(_NOTICE_BYTES))
        tensor = torch.frombuffer(padded, dtype=torch.uint8)
        return self._gloo.send([tensor], peer, _TAG)

    def _listen(self, peer, card, timeout):
        """Read the peer's next notice, unless some of its last one is left."""
        if self._theirs[peer]:
            return
        notice = torch.empty(_NOTICE_BYTES, dtype=torch.uint8, device="cpu")
        self._gloo.recv([notice], peer, _TAG).wait(timeout)
        their_card, ready, is_hollow, texts = json.loads(notice.numpy().tobytes())
        self._start = max(self._start, ready)
        self._is_hollow |= is_hollow
        if their_card == card:
            raise MismatchError(
                f"Duplicate GPU detected: rank {self._gloo.rank()} and rank {peer} are both on "
                f"{card}."
            )
        self._theirs[peer] = texts

    def _take_match(self, peer, entries):
        """Remove a pair that fits, and give our call. Each kind of operation keeps its order."""
        theirs = self._theirs[peer]
        for entry in _first_of_each_kind(entries, lambda entry: entry.text):
            if entry.counterpart in _first_of_each_kind(theirs, str):
                entries.remove(entry)
                theirs.remove(entry.counterpart)
                return entry.call
        raise MismatchError(
            f"simcard: NCCL pairs operations by their order. Rank {self._gloo.rank()} has issued "
            f"{' and '.join(entry.text for entry in entries)}, but rank {peer} has issued "
            f"{' and '.join(self._theirs.pop(peer))}."
        )


def _first_of_each_kind(items, text_of):
    firsts = {}
    for item in items:
        firsts.setdefault(text_of(item).split()[0], item)
    return list(firsts.values())
