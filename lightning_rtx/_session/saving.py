"""Save so that the whole checkpoint appears or none of it does, and all ranks learn which."""

import contextlib
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_rtx import _folders
from lightning_rtx._comm import Communicator
from lightning_rtx._durable import Draft
from lightning_rtx._errors import RTXError, SaveError
from lightning_rtx._session.models import Models


class FolderSave:
    """One save into a folder. Each rank that takes part writes its files under `path`.

    Any ranks may take part, since scripts often save on the main process alone. The ranks on one
    disk share a draft, and one of them puts it in place when all ranks have written.

    Args:
        writes: Whether this rank writes the weights. A save without such a rank only adds files.
        outside: Where a new folder's draft may lie, if not beside it.
    """

    def __init__(
        self, models: Models, folder: Path, *, writes: bool, outside: Path | None = None
    ) -> None:
        barrier = self._barrier = models.barrier
        self.folder, self._writes, self._explaining = folder.resolve(), writes, models.explaining
        # Ranks may give folders of their own, but not one "best" and the others "last".
        purpose = "save " + re.sub(r"\d", "", folder.name) * (not models.layout.stage)
        # After a known failure, a script may want to rescue what rank 0 has.
        is_rescue = barrier.has_lost_a_rank
        expects_all = barrier.was_joint and not is_rescue
        meeting = barrier.meet(purpose, barrier.patience, expects_all=expects_all)
        if (barrier.was_joint or len(meeting.present) > 1) and not is_rescue:
            # A save without a lost rank's files must not replace a whole one.
            barrier.check_none_lost(meeting)
        barrier.was_joint = not meeting.missing
        is_late = barrier.rank not in meeting.present
        self._party = [barrier.rank] if is_late else meeting.present
        self._follows = is_late and 0 in meeting.present
        self._name = f"{barrier.token}-{meeting.number}"
        self._error: BaseException | None = None
        self._failure: str | None = None
        self._draft: Draft | None = None
        self._has_written = self._commits = self.is_over = False
        self.path = self.folder
        with self.writing():
            parent = _folders.draft_parent(self.folder, outside or self.folder.parent)
            number = f"{meeting.number}-{self._party[0]}"
            self._draft = Draft(parent, self.folder.name, barrier.token, number)
            self.path = self._draft.path
            self.path.mkdir(exist_ok=True)
            self._commits = writes and self._draft.claim()  # it sees its own files soonest
        if self._error:
            self.finish()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Hold back an error of the block until `finish`, which raises it on every rank."""
        try:
            with self._explaining():  # a save may gather shards
                yield
        except Exception as error:
            if self._error is None:
                self._error, self._failure = error, self._first_cause(error)

    def _first_cause(self, error: Exception) -> str:
        """A write also fails if another rank has given up and removed the draft."""
        if not _is_write_error(error):
            return _describe(self._barrier.rank, error)
        others = [rank for rank in self._party if rank != self._barrier.rank]
        causes = self._barrier.collect(f"{self._name} given up", others, waits=False)
        if posted := next(filter(None, causes), None):
            return posted
        # A slow writer may outlive rank 0, and with it the store that held the posts.
        is_removed = self._draft and not self.path.parent.exists()
        if is_removed and (known := self._barrier.known_failure()):
            return known.rstrip(".")
        return _describe(self._barrier.rank, error, self._draft and self._draft.probe())

    def _give_up(self, error: BaseException) -> None:
        """Say why, before the draft is removed from under the ranks that are still writing."""
        cause = self._failure or _describe(self._barrier.rank, error)
        self._barrier.post(f"{self._name} given up", cause)

    def written(self, *, may_commit: bool = True) -> None:
        """Tell the other ranks that this one will write no more.

        The first on its disk that `may_commit` will put the draft in place.
        """
        if not self._has_written:
            self._has_written = True
            with self.writing():
                self._commits |= bool(may_commit and self._draft and self._draft.claim())
            committer = [self._barrier.rank] * self._commits
            post = {"failure": self._failure, "committer": committer, "writes": self._writes}
            self._barrier.post(f"{self._name} written", post)

    def finish(self) -> None:
        """Put the checkpoint in place. When this returns on any rank, it can be loaded."""
        if self.is_over:
            return
        self.is_over, barrier, is_done = True, self._barrier, False
        try:
            self.written()
            posts = self._collect(f"{self._name} written", self._party)
            self._collect(f"{self._name} done", [0] * self._follows)
            if self._commits:
                assert self._draft is not None
                with self.writing():
                    self._put_in_place(self._draft, any(post["writes"] for post in posts))
                barrier.post(f"{self._name} done", {"failure": self._failure})
            committers = [rank for post in posts for rank in post["committer"]]
            self._collect(f"{self._name} done", committers)
            barrier.post(f"{self._name} done", {"failure": None})  # for a rank that comes late
            is_done = True
        except BaseException as error:
            self._give_up(error)
            raise
        finally:
            if self._draft:  # otherwise, another rank may be putting it in place
                self._draft.close(removes=is_done or self._commits or bool(self._failure))
            barrier.leave(f"{self._name} left", self._party, has_failed=not is_done)

    def abandon(self) -> None:
        """End without a checkpoint. Call it while the exception that ends the save is in hand."""
        self.is_over, error = True, sys.exc_info()[1]
        if error and not self._has_written:  # or the others would only find the draft gone
            self._give_up(error)
            self._barrier.post(
                f"{self._name} written", {"failure": _describe(self._barrier.rank, error)}
            )
        if self._draft:
            self._draft.close(removes=not self._has_written)

    def _put_in_place(self, draft: Draft, has_other_writer: bool) -> None:
        if self._writes or has_other_writer:
            _folders.commit(draft.path, self.folder, self._name)
        else:
            _folders.add(draft.path, self.folder)
        for sibling in draft.siblings():
            if sibling.is_dir() and not sibling.is_symlink():
                _folders.add(sibling, self.folder.with_name(sibling.name))
            else:
                shutil.move(sibling, self.folder.with_name(sibling.name))

    def _collect(self, name: str, ranks: list[int]) -> list[dict[str, Any]]:
        """Give the other ranks' posts, or raise if any rank has failed.

        One that has failed waits for nobody: the others may be waiting for it elsewhere.
        """
        others, posts = [rank for rank in ranks if rank != self._barrier.rank], []
        for post in filter(None, self._barrier.collect(name, others, waits=not self._error)):
            if post["failure"]:  # it comes first, since that rank has then removed the draft
                self._failure = post["failure"]
                raise _failed(self.folder, post["failure"]) from self._error
            posts.append(post)
        if self._error and not _is_write_error(self._error):
            raise self._error
        if self._failure:
            raise _failed(self.folder, self._failure) from self._error
        return posts


@contextlib.contextmanager
def saving_folder(
    models: Models, folder: Path, *, writes: bool, outside: Path | None = None
) -> Iterator[Path]:
    """Give the folder in which the block is to write. See `FolderSave`."""
    save = FolderSave(models, folder, writes=writes, outside=outside)
    try:
        with save.writing():
            yield save.path
    except BaseException:
        save.abandon()
        raise
    save.finish()


@contextlib.contextmanager
def saving_together(comm: Communicator, path: object) -> Iterator[None]:
    """All ranks enter the block together. If it fails on any, all raise."""
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    mine = error and _describe(comm.members[comm.rank], error)
    failure = next(filter(None, comm.all_gather_object(mine)), None)
    if error and not _is_write_error(error):
        raise error
    if failure:
        raise _failed(path, failure) from error


def _is_write_error(error: BaseException) -> bool:
    """Whether it is of a kind that writers raise, and not a fault in the user's own code."""
    is_writers = type(error) is RuntimeError or type(error).__name__ == "SafetensorError"
    return (is_writers or isinstance(error, OSError)) and not isinstance(error, RTXError)


def _describe(rank: int, error: BaseException, reason: object = None) -> str:
    if isinstance(error, OSError):
        return f"on rank {rank}, {error}"
    if isinstance(error.__context__, OSError):
        reason = error.__context__
    return f"on rank {rank}, " + (f"{reason} ({error!r})" if reason else f"{error!r}")


def _failed(path: object, failure: str) -> SaveError:
    return SaveError(f"The checkpoint {path} was not saved: {failure}. Earlier ones are unharmed.")
