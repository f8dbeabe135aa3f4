"""Recognises Delta, Iceberg and Hudi tables.

Their folders hold Parquet files of which only a log says which are live. So such a folder must be
neither read nor replaced as plain Parquet.
"""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from spanmem.io.filesystems.paths import StoragePath

_MARKERS = {"_delta_log": "Delta", ".hoodie": "Hudi", ".hoodie_partition_metadata": "Hudi"}
_ICEBERG_METADATA = re.compile(r"(v\d+|\d+-[0-9a-f-]+)(\.gz)?\.metadata\.json(\.gz)?")


@dataclass(frozen=True)
class ManagedTable:
    """A folder that a table format manages, and that format's name."""

    folder: StoragePath
    format: str

    def __str__(self) -> str:
        article = "an" if self.format == "Iceberg" else "a"
        return f"{self.folder.label} is {article} {self.format} table"


def find_managed_table(
    root: StoragePath, names: Iterable[str], exists: Callable[[str], bool]
) -> ManagedTable | None:
    """Return a table that ``root``, or any of the files ``names`` under it, belongs to.

    ``names`` and ``exists`` take paths from ``root``.
    """
    folders = {""}
    for name in names:
        folder = os.path.dirname(name)
        while folder not in folders:
            folders.add(folder)
            folder = os.path.dirname(folder)
    for folder in sorted(folders):
        if table := _table_at(root, folder, exists):
            return table
    return _enclosing_table(root)


def _table_at(root: StoragePath, folder: str, exists: Callable[[str], bool]) -> ManagedTable | None:
    """Return the table whose log or metadata lies in this very folder, if there is one."""
    place = root / folder if folder else root
    for marker, format in _MARKERS.items():
        if exists(os.path.join(folder, marker)):
            return ManagedTable(place, format)
    if exists(os.path.join(folder, "metadata")):
        names = (place / "metadata").children()
        if any(map(_ICEBERG_METADATA.fullmatch, names)):
            return ManagedTable(place, "Iceberg")
    return None


def _enclosing_table(folder: StoragePath) -> ManagedTable | None:
    """Return the table above a Hive folder, or above Iceberg's folder "data", if there is one."""
    name = os.path.basename(folder.path if folder.system else os.path.realpath(folder.path))
    if name != "data" and "=" not in name:
        return None
    parent = folder.parent
    try:
        table = _table_at(parent, "", lambda marker: (parent / marker).exists())
    except OSError:  # the user may see nothing above the folder that they named
        return None
    return table or _enclosing_table(parent)
