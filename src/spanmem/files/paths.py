"""The files that a path or a pattern stands for, and the columns that their folders spell."""

import contextlib
import glob
import os
import re
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def find_files(source: str) -> tuple[Path, list[Path]]:
    """The folder that ``source`` starts from, and its files in natural order (2 before 10).

    Below that folder, names that begin with "_" or "." are passed over, as in other readers.
    """
    path = Path(os.path.expanduser(source))
    if path.is_file():
        return path.parent, [path]
    if source and path.is_dir():
        root, matches = path, [path]
    elif glob.has_magic(source):
        root = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]
    else:
        raise FileNotFoundError(f"there is no file or folder {source!r}")
    files = {
        file
        for match in matches
        if not any(map(_is_hidden, match.relative_to(root).parts))
        for file in _files_under(match)
    }
    if not files:
        raise FileNotFoundError(f"there are no data files in {source!r}")
    return root, sorted(files, key=_natural_order)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    names = [name for name in os.listdir(path) if not _is_hidden(name)]
    return [file for name in names for file in _files_under(path / name)]


def _natural_order(path: Path) -> tuple[list[int | str], Path]:
    runs = re.split(r"([0-9]+)", str(path))
    return [int(run) if i % 2 else run for i, run in enumerate(runs)], path


def hive_columns(root: Path, files: list[Path]) -> dict[str, pa.Array]:
    """For each ``name=value`` folder below ``root``, its value for each file.

    As in pyarrow, a column is int32 if all its values can be, and else a string. It is a string
    too if that would merge two values, such as 01 and 1.
    """
    rows = [
        dict(part.split("=", 1) for part in file.parent.relative_to(root).parts if "=" in part)
        for file in files
    ]
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        texts = (unquote(row.get(name, _HIVE_NULL)) for row in rows)
        values = pa.array([None if text == _HIVE_NULL else text for text in texts], pa.string())
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = values.cast(pa.int32())
            values = numbers if len(numbers.unique()) == len(values.unique()) else values
        columns[unquote(name)] = values
    return columns
