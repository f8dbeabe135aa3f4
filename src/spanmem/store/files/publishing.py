"""Output that all ranks write together, and that counts only once it is whole."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from spanmem.collectives.values import all_to_all
from spanmem.context import Context
from spanmem.errors import RankFailed
from spanmem.files.agreement import alike, on_all_ranks, on_first_rank
from spanmem.files.destination import check_in_sight
from spanmem.files.manifest import Description
from spanmem.files.output import DiskDraft, Draft, Drafting, naming_the_folder, output_at, sync
from spanmem.files.systems import locate
from spanmem.files.uploads import already_there

_Share = TypeVar("_Share")
_Draft = TypeVar("_Draft", bound=Draft)
Name = str | os.PathLike[str]


def on_disk(path: Name) -> Path:
    if isinstance(path, str) and "://" in path and not path.startswith("file://"):
        raise ValueError(
            f"this format cannot be used at a URL ({path.partition('://')[0]}://); name a path on "
            "a disk, or use a checkpoint or Parquet"
        )
    return Path(locate(path).path)


def write_folder(
    ctx: Context,
    folder: Name,
    overwrite: bool,
    filesystem: Any,
    write: Callable[[Draft], _Share],
    describe: Callable[[Draft, list[_Share]], Description],
) -> None:
    """Each rank calls ``write``. The first then calls ``describe`` on the results, in order."""
    place = alike(
        ctx,
        lambda: locate(folder, filesystem),
        lambda place: f"the output {place.path if place.system else os.path.abspath(place.path)}",
    )

    def begin(exits: contextlib.ExitStack) -> tuple[Draft, Callable[[list[_Share]], None]]:
        output = output_at(place, overwrite)
        exits.enter_context(output)
        return output.files, lambda shares: output.publish(describe(output.files, shares))

    _together(ctx, place.label, begin, write)


def write_files(
    ctx: Context,
    target: Path,
    overwrite: bool,
    existing: Callable[[], list[Path]],
    write: Callable[[Path], object],
) -> None:
    """Each rank writes in a draft folder, whose files then go beside ``target``.

    They replace the ``existing`` ones. Those all leave before the first new one comes, so that a
    crash in between cannot leave a full set of mixed age.
    """

    def replaced() -> list[Path]:
        for path in (paths := existing()):
            if path.is_dir():
                raise IsADirectoryError(f"{path} is a folder, and only a file can be replaced")
            if not overwrite:
                raise already_there(str(path))
        return paths

    def begin(exits: contextlib.ExitStack) -> tuple[DiskDraft, Callable[[list[None]], None]]:
        replaced()
        draft = exits.enter_context(Drafting(target)).files
        return draft, lambda _: _move_in(draft.path, target.parent, replaced())

    def write_own(draft: DiskDraft) -> None:
        with naming_the_folder(target.parent):
            write(draft.path)

    _together(ctx, str(target.parent), begin, write_own)


def _move_in(draft: Path, folder: Path, old: list[Path]) -> None:
    arrivals = [(path, folder / path.name) for path in sorted(draft.iterdir())]
    in_one_step = len(arrivals) == 1 and old == [arrivals[0][1]]
    departures = [] if in_one_step else [(path, draft / f".old-{i}") for i, path in enumerate(old)]
    with naming_the_folder(folder), contextlib.ExitStack() as undo:
        folder.mkdir(parents=True, exist_ok=True)
        for moves in (departures, arrivals):
            for source, destination in moves:
                source.replace(destination)
                if not in_one_step:
                    undo.callback(destination.replace, source)
            sync(folder)
        undo.pop_all()


def _together(
    ctx: Context,
    label: str,
    begin: Callable[[contextlib.ExitStack], tuple[_Draft, Callable[[list[_Share]], None]]],
    write: Callable[[_Draft], _Share],
) -> None:
    """On the first rank, ``begin`` gives a draft and the way to publish it."""
    exits, publishers = contextlib.ExitStack(), []

    def open_draft() -> _Draft:
        draft, publisher = begin(exits)
        publishers.append(publisher)
        return draft

    def write_own() -> _Share:
        with ctx._manager.recorder.phase("write"):
            return write(draft)

    def publish() -> None:
        with exits:
            publishers[0]([shares[rank] for rank in range(ctx.size)])

    with exits:
        draft = on_first_rank(ctx, open_draft)
        try:
            on_all_ranks(ctx, lambda: check_in_sight(draft, label))
            shares = all_to_all({0: on_all_ranks(ctx, write_own)}, ctx)
            on_first_rank(ctx, publish)
        except RankFailed as error:
            if ctx.rank and error.rank == ctx._team.members[0]:  # else that rank cleans up
                draft.discard()
            raise
