"""Makes tables whose text is coded in some batches or in all, as a Parquet scan's may be."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import spanmem as sm
from spanmem.table import coded_text, types
from spanmem.table.flat_column import FlatColumn
from spanmem.table.layout import storage_of
from spanmem.table.record_batch import RecordBatch

CODINGS = ["plain", "shared", "own", "mixed"]
"""Text is not coded; has one dictionary; has one for each batch; or is any of these, at random."""


def entries_of(values):
    """Return the distinct values of some text, as a dictionary has them."""
    distinct = {value.encode() if isinstance(value, str) else value for value in values.to_pylist()}
    return pa.array(sorted(distinct - {None}), pa.large_binary())


def coded_column(runtime, values, entries=None):
    """Code an array, by ``entries`` or else by its own values."""
    entries = entries_of(values) if entries is None else entries
    numbers = pc.index_in(values.cast(pa.large_binary()), entries).fill_null(0)
    type = coded_text.code_type(len(entries))
    codes = FlatColumn.from_array(runtime, numbers.cast(type).to_numpy(), type)
    if values.null_count:
        valid = np.asarray(values.is_valid())
        codes = codes.with_mask(FlatColumn.from_array(runtime, valid, pa.bool_()).data)
    return coded_text.from_codes(runtime, values.type, codes, entries)


def table(ctx, data, coding, batch_rows=100, seed=0):
    """Import a pyarrow table in batches, with its text coded in one of the `CODINGS`."""
    runtime, rng = ctx.runtime, np.random.default_rng(seed)
    texts = [field.name for field in data.schema if types.is_text(storage_of(field.type))]
    shared = {name: entries_of(data[name]) for name in texts}

    def column(name, values):
        chosen = rng.choice(CODINGS[:3]) if coding == "mixed" else coding
        if name not in texts or chosen == "plain":
            return sm.Table.from_arrow({name: values}, ctx).as_one_batch()
        return coded_column(runtime, values, shared[name] if chosen == "shared" else None)

    batches = [
        RecordBatch.from_columns(runtime, len(rows), map(column, rows.schema.names, rows.columns))
        for rows in data.to_batches(batch_rows)
        if len(rows)
    ]
    return sm.Table.from_record_batches(runtime, data.schema, batches)


def dataset(ctx, data, coding, seed=0):
    """Make a dataset of this rank's even share of a table. Its batches stay as they are."""
    start, end = (len(data) * rank // ctx.size for rank in (ctx.rank, ctx.rank + 1))
    batches = table(ctx, data[start:end], coding, seed=seed + ctx.rank).record_batches()
    return sm.Dataset.from_record_batches(ctx, data.schema, batches)


def coded_columns(table):
    """Return the names of the columns that every batch of a table codes."""
    batches = table.record_batches()
    assert batches
    names = enumerate(table.column_names)
    return [name for index, name in names if all(batch.is_coded(index) for batch in batches)]
