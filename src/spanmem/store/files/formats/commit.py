"""Commits loose files on a disk, which all ranks write together, once all of them are whole."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from spanmem.context import Context
from spanmem.io.commit.committer import OutputCommitter
from spanmem.io.commit.disk import (
    DiskStagingFolder,
    TemporaryStagingFolder,
    reporting_disk_full,
    sync,
)
from spanmem.io.commit.overwrite import already_exists_error
from spanmem.io.commit.permissions import copy_strictest_permissions
from spanmem.io.filesystems.paths import locate
from spanmem.store.files.types import PathName


def disk_path(path: PathName) -> Path:
    """Return a caller's path, or raise if it is the URL of anything but a local file."""
    if isinstance(path, str) and "://" in path and not path.startswith("file://"):
        raise ValueError(
            f"this format cannot be used at a URL ({path.partition('://')[0]}://); name a path on "
            "a disk, or use a checkpoint or Parquet"
        )
    return Path(locate(path).path)


def write_files(
    ctx: Context,
    target: Path,
    overwrite: bool,
    find_existing: Callable[[], list[Path]],
    write: Callable[[Path], object],
    magic: bytes = b"",
) -> None:
    """Let each rank ``write`` in a staging folder, and then move the files beside ``target``.

    All ranks call this together. The new files replace those that ``find_existing`` lists. A file
    that does not start with the format's ``magic`` number is of another kind, and is never replaced
    unless it is empty.
    """

    def files_to_replace() -> list[Path]:
        paths = find_existing()
        for path in paths:
            _check_replaceable(path, overwrite, magic)
        return paths

    def begin(
        exits: contextlib.ExitStack,
    ) -> tuple[DiskStagingFolder, Callable[[list[None]], None]]:
        is_replacing = bool(files_to_replace())
        staging = exits.enter_context(TemporaryStagingFolder(target)).staging
        if is_replacing:
            staging.path.chmod(0o700)  # until the new files have the old ones' permissions
        return staging, lambda _: _swap_in(staging.path, target.parent, files_to_replace())

    def write_own(staging: DiskStagingFolder) -> None:
        with reporting_disk_full(target.parent):
            write(staging.path)

    OutputCommitter(ctx, str(target.parent), begin).write_and_commit(write_own)


def _check_replaceable(path: Path, overwrite: bool, magic: bytes) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, and only a file can be replaced")
    if not overwrite:
        raise already_exists_error(str(path))
    with path.open("rb") as file:
        if file.read(len(magic)) not in (magic, b""):
            raise FileExistsError(
                f"{path} cannot be overwritten: it is another kind of file. Choose another "
                "name, or delete it yourself"
            )


def _swap_in(staging: Path, folder: Path, old_files: list[Path]) -> None:
    """Move the staged files into ``folder``. An error undoes the moves made so far.

    All old files leave before the first new one comes, so that a crash in between cannot leave a
    full set of mixed age. One file that replaces its namesake needs only one rename.
    """
    staged = sorted(staging.iterdir())
    copy_strictest_permissions(old_files, staged)
    moves_in = [(path, folder / path.name) for path in staged]
    is_one_rename = len(staged) == 1 and old_files == [folder / staged[0].name]
    moves_out = []
    if not is_one_rename:
        moves_out = [(path, staging / f".old-{number}") for number, path in enumerate(old_files)]

    with reporting_disk_full(folder), contextlib.ExitStack() as undo:
        folder.mkdir(parents=True, exist_ok=True)
        for moves in (moves_out, moves_in):
            for source, destination in moves:
                source.replace(destination)
                if not is_one_rename:
                    undo.callback(destination.replace, source)
            sync(folder)
        undo.pop_all()
