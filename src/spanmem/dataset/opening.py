"""The ways to make a `Dataset`. docs/files.md describes the formats."""

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from spanmem.context import Context, resolve
from spanmem.dataset.dataset import Dataset, check_dataset
from spanmem.dataset.flow import Chunk
from spanmem.dataset.inputs import Concat, Held, Scan, evened
from spanmem.files import opening
from spanmem.files.paths import Paths
from spanmem.files.source import Source
from spanmem.table import schemas
from spanmem.table.frame import Frame
from spanmem.table.table import intake_of


def _scan(ctx: Context, source: Source) -> Dataset:
    schemas.with_distinct_names(source.schema)
    return Dataset._of(ctx, Scan(source, ctx.size))


def read_parquet(
    path: Paths,
    columns: Sequence[str] | None = None,
    filter: pc.Expression | None = None,
    filesystem: Any = None,
    ctx: Context | None = None,
) -> Dataset:
    """A file, a folder, a glob or a list of them, of which only the footers are read now.

    ``filter`` is a pyarrow expression, and skips the folders and row groups that it can.
    ``filesystem`` is pyarrow's or fsspec's.
    """
    return _scan(resolve(ctx), opening.open_parquet(path, columns, filter, filesystem))


def read_ipc(
    path: Paths,
    columns: Sequence[str] | None = None,
    filesystem: Any = None,
    ctx: Context | None = None,
) -> Dataset:
    """Arrow IPC, as files (Feather) or streams. The arguments are as for `read_parquet`."""
    return _scan(resolve(ctx), opening.open_ipc(path, columns, filesystem))


def read_json(
    path: Paths,
    columns: Sequence[str] | None = None,
    schema: Any = None,
    filesystem: Any = None,
    ctx: Context | None = None,
) -> Dataset:
    """JSON Lines, with ``path``, ``columns`` and ``filesystem`` as for `read_parquet`.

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
    """CSV in any usual dialect. ``path``, ``columns`` and ``filesystem`` are `read_parquet`'s.

    All ranks call this together, and read it now for the types not in ``schema``. The
    ``separator``, and the ``options`` ``header``, ``skip_lines``, ``decimal`` and ``date_format``,
    are found from the files unless given. The other options are ``quote``, ``encoding`` and
    ``keep_empty_rows``.
    """
    ctx = resolve(ctx)
    source = opening.open_csv(path, columns, schema, separator, filesystem, ctx, **options)
    return _scan(ctx, source)


def from_arrow(data: Any, ctx: Context | None = None) -> Dataset:
    """Each rank gives its share: anything that `Table.from_arrow` takes, or a list of such.

    The rows are kept, spillable. A rank with none gives an empty table with the same schema.
    """
    ctx = resolve(ctx)
    memory, tables = ctx._manager, data if isinstance(data, list | tuple) else [data]
    if not tables:
        raise ValueError("from_arrow needs a table for its schema, even an empty one")
    found = list[pa.Schema]()

    def chunks() -> Iterable[Chunk]:
        for place, table in enumerate(tables):
            intake = intake_of(memory, table)
            known = found.pop() if found else intake.schema
            found.append(schemas.merge(known, intake.schema, "table 0", f"table {place}"))
            yield from (Chunk(0, Frame(memory, intake.form, batch)) for batch in intake.batches)

    kept = list(evened(chunks(), min(memory.batch_bytes, 256 << 20 if memory.gpu else 1 << 20)))
    return Dataset._of(ctx, Held(schemas.with_distinct_names(found[0]), kept, "from arrow"))


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The rows of each in turn. All have the same columns, in any order, with the same types."""
    if not (datasets := list(datasets)):
        raise ValueError("concat needs at least one dataset")
    first, plans = check_dataset(datasets[0], "each input of concat"), []
    for dataset in datasets:
        first._check_fellow(dataset, "concat")
        alike = sorted(dataset.schema.names) == sorted(first.schema.names)
        plans.append(dataset._plan.narrowed(first.schema.names) if alike else dataset._plan)
    return first._then(Concat(plans))
