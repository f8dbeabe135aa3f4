"""Reads the columns of Hive partitioning from the names of ``name=value`` folders."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import PurePath
from urllib.parse import unquote

import pyarrow as pa

from spanmem.io.filesystems.paths import InputFile

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def hive_texts(files: list[InputFile]) -> dict[str, pa.Array]:
    """Return, for the name of each ``name=value`` folder, its text for each file."""
    rows = [dict(map(_name_and_value, filter(_is_hive_folder, file.folders))) for file in files]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: pa.array([row.get(name) for row in rows], pa.string()) for name in names}


def hive_columns(files: list[InputFile], taken: Sequence[str]) -> dict[str, pa.Array]:
    """Return, for each ``name=value`` folder whose name is not ``taken``, each file's value.

    A column is int32 if every value prints back as the folder has it, and else a string.
    """
    texts = hive_texts(files)
    return {name: _as_numbers(values) for name, values in texts.items() if name not in taken}


def has_hive_folders(files: list[InputFile]) -> bool:
    """Say whether any of the files has a ``name=value`` folder that counts."""
    return any(_is_hive_folder(folder) for file in files for folder in file.folders)


def with_folders_above(files: list[InputFile]) -> list[InputFile]:
    """Return files that were named one by one, with the folders that lie below their table's root.

    That root is the nearest folder that holds them all and is not itself ``name=value``. Only
    the folders that the user wrote count, and so not the working directory.
    """
    parents = [PurePath(os.path.normpath(file.label)).parent.parts for file in files]
    levels = (set(folders) for folders in zip(*parents, strict=False))
    shared_levels = takewhile(lambda folders: len(folders) == 1, levels)
    depth = len(list(shared_levels))
    while depth and _is_hive_folder(parents[0][depth - 1]):
        depth -= 1
    return [replace(file, folders=own[depth:]) for file, own in zip(files, parents, strict=True)]


def _is_hive_folder(folder: str) -> bool:
    return folder.find("=") > 0


def _name_and_value(folder: str) -> tuple[str, str | None]:
    name, _, value = folder.partition("=")
    return _unescaped(name), None if value == _HIVE_NULL else _unescaped(value)


def _unescaped(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:  # so its "%" is no escape
        return text


def _as_numbers(texts: pa.Array) -> pa.Array:
    """Parse texts as int32 if every one prints back the same, and otherwise keep them."""
    try:
        numbers = texts.cast(pa.int32())
    except pa.ArrowInvalid:
        return texts
    return numbers if numbers.cast(pa.string()).equals(texts) else texts
