"""Coordinates the ranks that write one output, so that it counts only once it is whole."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Generic, Self, TypeVar

from spanmem.collectives.consistency import check_consistent, on_all_ranks, on_first_rank
from spanmem.collectives.values import all_to_all
from spanmem.context import Context
from spanmem.errors import RankFailed
from spanmem.io.commit.disk import DiskWriteAttempt
from spanmem.io.commit.object_store import ObjectStagingFolder, ObjectWriteAttempt
from spanmem.io.commit.overwrite import OverwritePolicy
from spanmem.io.commit.staging import StagingFolder
from spanmem.io.filesystems.paths import StoragePath, locate
from spanmem.io.listing.manifest import WritableManifest

_Staging = TypeVar("_Staging", bound=StagingFolder)
_Share = TypeVar("_Share")

Begin = Callable[[ExitStack], tuple[_Staging, Callable[[list[_Share]], None]]]
"""A function that starts an attempt, and registers its clean-up on the stack that it is given.

It returns the staging folder, and the function that publishes it. That takes each rank's share,
which says what the rank has written.
"""


def check_visible(staging: StagingFolder, folder: str) -> None:
    """Raise unless this host sees the staging folder, as it does on a shared file system."""
    if not staging.exists():
        raise FileNotFoundError(
            f"{socket.gethostname()} does not see {folder}; write where all hosts can"
        )


class OutputCommitter(Generic[_Staging, _Share]):
    """Commits an output. All ranks enter it together, write in ``staging``, and call `commit`.

    Only rank 0 calls ``begin``. An error in entering or committing is raised as itself on every
    rank, and the context stays usable. Leaving without a commit removes what was written.
    """

    staging: _Staging

    def __init__(self, ctx: Context, label: str, begin: Begin[_Staging, _Share]) -> None:
        self.label = label
        self._ctx = ctx
        self._begin = begin
        self._cleanup = ExitStack()
        self._committing = False

    def __enter__(self) -> Self:
        def begin() -> _Staging:
            staging, self._publish = self._begin(self._cleanup)
            return staging

        with ExitStack() as undo:
            undo.push(self._cleanup)
            self.staging = on_first_rank(self._ctx, begin)
            undo.push(self)
            on_all_ranks(self._ctx, lambda: check_visible(self.staging, self.label))
            undo.pop_all()
        return self

    def commit(self, share: _Share) -> None:
        """Publish the ranks' shares. On return the output is there for every rank."""

        def publish() -> None:
            with self._cleanup:
                self._publish([shares[rank] for rank in range(self._ctx.size)])

        self._committing = True
        shares = all_to_all({0: share}, self._ctx)
        on_first_rank(self._ctx, publish)

    def write_and_commit(self, write: Callable[[_Staging], _Share]) -> None:
        """Enter, write and commit. An error of any rank's ``write`` is raised on every rank."""

        def write_own() -> _Share:
            with self._ctx.runtime.recorder.phase("write"):
                return write(self.staging)

        with self:
            self.commit(on_all_ranks(self._ctx, write_own))

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._cleanup.close()
        if not error or self._ctx.rank == 0:
            return
        # Rank 0 cleans up, unless it is dead or may not know of this rank's latest uploads.
        first_rank = self._ctx.process_group.members[0]
        is_first_rank_lost = isinstance(error, RankFailed) and error.rank == first_rank
        was_uploading = isinstance(self.staging, ObjectStagingFolder) and not self._committing
        if is_first_rank_lost or was_uploading:
            self.staging.discard()


def new_write_attempt(
    folder: StoragePath, policy: OverwritePolicy
) -> DiskWriteAttempt | ObjectWriteAttempt:
    """Return an attempt to write a folder, of the kind that its file system needs.

    One process enters the attempt, hands its ``staging`` to the ranks, and calls ``publish``.
    """
    if folder.system:
        return ObjectWriteAttempt(folder, policy)
    return DiskWriteAttempt(folder.label, policy)


def folder_committer(
    ctx: Context,
    folder: str | os.PathLike[str],
    policy: OverwritePolicy,
    filesystem: Any,
    describe: Callable[[StagingFolder, list[_Share]], WritableManifest],
) -> OutputCommitter[StagingFolder, _Share]:
    """Return the committer of a folder. All ranks call this together, with the same folder.

    ``describe`` makes the manifest on rank 0, from the ranks' shares in rank order.
    """
    output = check_consistent(ctx, lambda: locate(folder, filesystem), _name_output)

    def begin(cleanup: ExitStack) -> tuple[StagingFolder, Callable[[list[_Share]], None]]:
        attempt = new_write_attempt(output, policy)
        cleanup.enter_context(attempt)

        def publish(shares: list[_Share]) -> None:
            attempt.publish(describe(attempt.staging, shares))

        return attempt.staging, publish

    return OutputCommitter(ctx, output.label, begin)


def _name_output(folder: StoragePath) -> str:
    path = folder.path if folder.system else os.path.abspath(folder.path)
    return f"the output {path}"
