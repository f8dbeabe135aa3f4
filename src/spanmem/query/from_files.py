"""The ways to make a `Dataset` from files. docs/files.md describes the formats."""

from collections.abc import Sequence
from typing import Any

import pyarrow.compute as pc

from spanmem.context import Context, resolve
from spanmem.io import opening
from spanmem.io.listing.file_listing import Paths
from spanmem.io.scan.source import FileSource
from spanmem.query.dataset import Dataset
from spanmem.query.logical.nodes import Scan
from spanmem.table import schemas


def _scan(ctx: Context, source: FileSource) -> Dataset:
    schemas.with_distinct_names(source.schema)
    return Dataset.from_plan(ctx, Scan(source))


def read_parquet(
    path: Paths,
    columns: Sequence[str] | None = None,
    filter: pc.Expression | None = None,
    filesystem: Any = None,
    ctx: Context | None = None,
    *,
    schema: Any = None,
) -> Dataset:
    """Read a file, a folder, a glob or a list of them. Only the footers are read now.

    The files' columns are matched by name. ``schema`` is a pyarrow schema or a dict, of some
    columns or all, whose values are converted without loss or else raise.
    ``filter`` is a pyarrow expression, and skips the folders and row groups that it can.
    ``filesystem`` is pyarrow's or fsspec's.
    """
    return _scan(resolve(ctx), opening.open_parquet(path, columns, filter, filesystem, schema))


def read_ipc(
    path: Paths,
    columns: Sequence[str] | None = None,
    filesystem: Any = None,
    ctx: Context | None = None,
    *,
    schema: Any = None,
) -> Dataset:
    """Read Arrow IPC, as files (Feather) or streams. The arguments are as for `read_parquet`."""
    return _scan(resolve(ctx), opening.open_ipc(path, columns, filesystem, schema))


def read_json(
    path: Paths,
    columns: Sequence[str] | None = None,
    schema: Any = None,
    filesystem: Any = None,
    ctx: Context | None = None,
) -> Dataset:
    """Read JSON Lines, with ``path``, ``columns`` and ``filesystem`` as for `read_parquet`.

    All ranks call this together, and read it now for the types not in ``schema``.
    """
    ctx = resolve(ctx)
    return _scan(ctx, opening.open_json(path, columns, schema, filesystem, ctx))


def read_csv(
    path: Paths,
    columns: Sequence[str] | None = None,
    schema: Any = None,
    separator: str | None = None,
    filesystem: Any = None,
    ctx: Context | None = None,
    **options: Any,
) -> Dataset:
    """Read CSV in any usual dialect. ``path``, ``columns`` and ``filesystem`` are `read_parquet`'s.

    All ranks call this together, and read it now for the types not in ``schema``. The
    ``separator``, and the ``options`` ``header``, ``skip_lines``, ``decimal`` and ``date_format``,
    are found from the files unless given. The other options are ``quote``, ``encoding`` and
    ``keep_empty_rows``.
    """
    ctx = resolve(ctx)
    source = opening.open_csv(path, columns, schema, separator, filesystem, ctx, **options)
    return _scan(ctx, source)
