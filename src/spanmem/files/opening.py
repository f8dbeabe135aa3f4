"""Finds and describes the files of each format. Nothing here holds them open."""

from collections.abc import Sequence
from typing import Any

import pyarrow.compute as pc

from spanmem.files.parquet_reader import ParquetSource
from spanmem.files.paths import Paths, find_files
from spanmem.files.scan import scan
from spanmem.files.source import Source


def open_parquet(
    path: Paths,
    columns: Sequence[str] | None = None,
    filter: pc.Expression | None = None,
    filesystem: Any = None,
) -> Source:
    found = scan(find_files(path, filesystem), filter)
    return _with_columns(ParquetSource(found, found.schema), columns)


def open_any(path: Paths) -> Source:
    return open_parquet(path)


def _with_columns(source: Source, columns: Sequence[str] | None) -> Source:
    return source if columns is None else source.select(columns)
