"""Loose files on a disk, which all ranks write together and which appear once all are whole."""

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


def on_disk(path: PathName) -> Path:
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
    existing: Callable[[], list[Path]],
    write: Callable[[Path], object],
    magic: bytes = b"",
) -> None:
    """Each rank writes in a draft folder, whose files then go beside ``target``.

    They replace the ``existing`` ones. Those all leave before the first new one comes, so that a
    crash in between cannot leave a full set of mixed age. A file that does not start with the
    format's ``magic`` number is of another kind, and is never replaced unless it is empty.
    """

    def replaced() -> list[Path]:
        for path in (paths := existing()):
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
        return paths

    def begin(
        exits: contextlib.ExitStack,
    ) -> tuple[DiskStagingFolder, Callable[[list[None]], None]]:
        is_replacing = bool(replaced())
        draft = exits.enter_context(TemporaryStagingFolder(target)).staging
        if is_replacing:
            draft.path.chmod(0o700)  # until the new files have the old ones' permissions
        return draft, lambda _: _move_in(draft.path, target.parent, replaced())

    def write_own(draft: DiskStagingFolder) -> None:
        with reporting_disk_full(target.parent):
            write(draft.path)

    OutputCommitter(ctx, str(target.parent), begin).write_and_commit(write_own)


def _move_in(draft: Path, folder: Path, old: list[Path]) -> None:
    arrivals = [(path, folder / path.name) for path in sorted(draft.iterdir())]
    copy_strictest_permissions(old, draft.iterdir())
    in_one_step = len(arrivals) == 1 and old == [arrivals[0][1]]
    departures = [] if in_one_step else [(path, draft / f".old-{i}") for i, path in enumerate(old)]
    with reporting_disk_full(folder), contextlib.ExitStack() as undo:
        folder.mkdir(parents=True, exist_ok=True)
        for moves in (departures, arrivals):
            for source, destination in moves:
                source.replace(destination)
                if not in_one_step:
                    undo.callback(destination.replace, source)
            sync(folder)
        undo.pop_all()
