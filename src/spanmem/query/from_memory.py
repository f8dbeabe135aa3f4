"""The ways to make a `Dataset` from tables in memory, or from other datasets."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from spanmem.context import Context, resolve
from spanmem.query.dataset import Dataset, check_dataset, check_same_context, rows_held_by
from spanmem.query.logical.nodes import InMemory, Union, select
from spanmem.query.logical.plan import LogicalPlan, bottom_up
from spanmem.query.physical.batches import drain
from spanmem.query.physical.scans.arrow import ArrowScan
from spanmem.query.physical.scans.files import coalesce_batches
from spanmem.query.physical.task_context import PartitionBatch
from spanmem.runtime.runtime import Runtime
from spanmem.table import schemas
from spanmem.table.interop import pandas_index
from spanmem.table.interop.importing import ImportedTable
from spanmem.table.interop.index_column import true_index, with_index
from spanmem.table.interop.pandas_index import UNNAMED, PandasRangeIndex
from spanmem.table.ops.borrowed_buffers import copy_if_borrowed
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import import_any


def from_arrow(data: Any, ctx: Context | None = None, *, replicated: bool | None = None) -> Dataset:
    """Make a dataset of anything that `Table.from_arrow` takes, or of a list of such.

    Each rank gives its share of the rows, or an empty table with the same schema. With
    ``replicated=True`` each gives the same whole table, which counts once. If all ranks give the
    same rows, the first action raises unless ``replicated`` says which of the two is meant.
    This call itself waits for no other rank. It copies the rows, and the copy can spill.
    """
    if not isinstance(replicated, bool | None):
        raise TypeError(f"replicated must be True, False or None, not {replicated!r}")
    ctx = resolve(ctx)
    runtime = ctx.runtime
    tables = data if isinstance(data, list | tuple) else [data]
    if not tables:
        raise ValueError("from_arrow needs a table for its schema, even an empty one")
    parts = [_copied(runtime, table) for table in tables]
    indexes = [part.index for part in parts if part.index]
    is_share = ctx.size > 1 and not replicated
    keeps_index = _index_is_kept(parts, indexes, is_share)
    if keeps_index:
        parts = [with_index(runtime, part, part.index) if part.index else part for part in parts]
    schema = schemas.with_distinct_names(parts[0].schema)
    for index, part in enumerate(parts):
        schema = schemas.merge(schema, part.schema, "table 0", f"table {index}")
    if is_share:
        schema = pandas_index.without_range(schema)
    batches = list(_coalesced(runtime, parts))
    node = ArrowScan(ctx, schema, batches, replicated, [] if keeps_index else indexes)
    node.range_indexes = [] if is_share else indexes
    return Dataset.from_plan(ctx, InMemory(node))


def _copied(runtime: Runtime, table: Any) -> ImportedTable:
    """Read a table to its end, into memory of our own."""
    imported = import_any(runtime, table)
    copies = replace(imported, batches=map(copy_if_borrowed, imported.batches))
    batches = list(_coalesced(runtime, [copies]))
    return replace(imported, batches=drain(batches), index=true_index(imported, batches))


def _coalesced(runtime: Runtime, parts: Iterable[ImportedTable]) -> Iterator[RecordBatch]:
    """Yield the tables' rows in batches of a good size for the device."""
    max_bytes = min(runtime.batch_bytes, 256 << 20 if runtime.gpu else 1 << 20)
    items = (PartitionBatch(0, batch) for part in parts for batch in part.batches)
    return (batch for _, batch in coalesce_batches(items, max_bytes))


def _index_is_kept(
    parts: list[ImportedTable], indexes: list[PandasRangeIndex], is_share: bool
) -> bool:
    """Say whether the tables' pandas range indexes become a column."""
    stored = {name for part in parts for name in pandas_index.index_columns(part.schema)}
    if any(index.column in stored for index in indexes):
        return True
    if is_share:
        # Rows 100 to 199 may be a share of a default index. The first action checks that they are.
        return any(index.name is not None or index.labels.step != 1 for index in indexes)
    return not pandas_index.is_default(indexes)


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """Give each dataset's rows in turn. All have the same columns and types, in any order."""
    datasets = list(datasets)
    if not datasets:
        raise ValueError("concat needs at least one dataset")
    first = check_dataset(datasets[0], "each input of concat")
    for dataset in datasets:
        check_same_context(first, dataset, "concat")
    plans = _without_row_numbers([dataset.plan for dataset in datasets])
    names = plans[0].schema.names
    in_one_order = [
        select(plan, names) if sorted(plan.schema.names) == sorted(names) else plan
        for plan in plans
    ]
    return first.with_plan(Union(tuple(in_one_order)))


def _without_row_numbers(plans: list[LogicalPlan]) -> list[LogicalPlan]:
    """Drop the index columns of pandas frames that are the chunks of one with the default index.

    `from_arrow` keeps the index of each chunk but the first, since it sees one at a time.
    """
    if len({UNNAMED in plan.schema.names for plan in plans}) == 1:
        return plans
    indexes = list(map(_range_indexes_of, plans))
    if not pandas_index.is_default([index for own in indexes for index in own]):
        return plans
    return [
        plan
        if pandas_index.is_default(own)
        else select(plan, [name for name in plan.schema.names if name != UNNAMED])
        for plan, own in zip(plans, indexes, strict=True)
    ]


def _range_indexes_of(plan: LogicalPlan) -> list[PandasRangeIndex]:
    """List the range indexes of the pandas frames that a plan's rows come from."""
    held = filter(None, map(rows_held_by, bottom_up(plan)))
    return [index for rows in held for index in rows.range_indexes]
