"""Commits output that all ranks write together, so that it counts only once it is whole."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Generic, Self, TypeVar

from spanmem.collectives.consistency import check_consistent, on_all_ranks, on_first_rank
from spanmem.collectives.values import all_to_all
from spanmem.context import Context
from spanmem.errors import RankFailed
from spanmem.io.commit.disk import StagingFolder, new_write_attempt
from spanmem.io.commit.object_store import ObjectStagingFolder
from spanmem.io.commit.overwrite import OverwritePolicy
from spanmem.io.filesystems.paths import locate
from spanmem.io.listing.manifest import WritableManifest

_Draft = TypeVar("_Draft", bound=StagingFolder)
_Share = TypeVar("_Share")

Begin = Callable[[ExitStack], tuple[_Draft, Callable[[list[_Share]], None]]]
"""Gives a draft, which the stack will remove, and the way to publish it from the ranks' shares."""


def check_visible(draft: StagingFolder, folder: str) -> None:
    if not draft.exists():
        raise FileNotFoundError(
            f"{socket.gethostname()} does not see {folder}; write where all hosts can"
        )


class OutputCommitter(Generic[_Draft, _Share]):
    """An output committer. All ranks enter it together, write in its ``draft``, and `commit`.

    Only rank 0 calls ``begin``. An error in entering or committing is raised as itself on every
    rank, and the context stays usable. Leaving without a commit removes what was written.
    """

    staging: _Draft

    def __init__(self, ctx: Context, label: str, begin: Begin[_Draft, _Share]) -> None:
        self._ctx, self.label, self._begin = ctx, label, begin
        self._exits, self._committing = ExitStack(), False

    def __enter__(self) -> Self:
        def begin() -> _Draft:
            draft, self._publish = self._begin(self._exits)
            return draft

        with ExitStack() as undo:
            undo.push(self._exits)
            self.staging = on_first_rank(self._ctx, begin)
            undo.push(self)
            on_all_ranks(self._ctx, lambda: check_visible(self.staging, self.label))
            undo.pop_all()
        return self

    def commit(self, share: _Share) -> None:
        """Publish the ranks' shares. On return the output is there for every rank."""

        def publish() -> None:
            with self._exits:
                self._publish([shares[rank] for rank in range(self._ctx.size)])

        self._committing = True
        shares = all_to_all({0: share}, self._ctx)
        on_first_rank(self._ctx, publish)

    def write_and_commit(self, write: Callable[[_Draft], _Share]) -> None:
        """Enter, write and commit. An error of any rank's ``write`` is raised on every rank."""

        def write_own() -> _Share:
            with self._ctx.runtime.recorder.phase("write"):
                return write(self.staging)

        with self:
            self.commit(on_all_ranks(self._ctx, write_own))

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._exits.close()
        if error and self._ctx.rank:
            # The first rank cleans up, unless it is dead or does not know of the latest uploads.
            orphaned = (
                isinstance(error, RankFailed) and error.rank == self._ctx.process_group.members[0]
            )
            if orphaned or (isinstance(self.staging, ObjectStagingFolder) and not self._committing):
                self.staging.discard()


def folder_committer(
    ctx: Context,
    folder: str | os.PathLike[str],
    policy: OverwritePolicy,
    filesystem: Any,
    describe: Callable[[StagingFolder, list[_Share]], WritableManifest],
) -> OutputCommitter[StagingFolder, _Share]:
    """Make the committer of a folder. All ranks call this together.

    ``describe`` makes the manifest, from the shares by rank.
    """

    def begin(exits: ExitStack) -> tuple[StagingFolder, Callable[[list[_Share]], None]]:
        output = new_write_attempt(place, policy)
        exits.enter_context(output)
        return output.staging, lambda shares: output.publish(describe(output.staging, shares))

    place = check_consistent(
        ctx,
        lambda: locate(folder, filesystem),
        lambda place: f"the output {place.path if place.system else os.path.abspath(place.path)}",
    )
    return OutputCommitter(ctx, place.label, begin)
