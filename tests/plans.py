"""Runs plans on sessions, and asks DuckDB for the right answers."""

import contextlib
import math
from collections import Counter

import pyarrow as pa
import pytest

import spanmem as sm


def share(ctx, table, chunk=None):
    """This rank's run of a table's rows. Runs are uneven, and with four ranks one is empty."""
    cuts = {1: [0, 1], 2: [0, 0.3, 1]}.get(ctx.size) or [0, 0.5, 0.5, *[0.8] * (ctx.size - 3), 1]
    start, end = (int(cut * len(table)) for cut in cuts[ctx.rank : ctx.rank + 2])
    own = table.slice(start, end - start)
    chunked = pa.Table.from_batches(own.to_batches(chunk), table.schema)
    return sm.from_arrow(chunked, replicated=False)


@contextlib.contextmanager
def cramped(ctx, operator_budget):
    """Operators plan as if the budgets were tiny, so that few rows take the out-of-core paths."""
    runtime = ctx.runtime
    if operator_budget:
        runtime.batch_bytes = runtime.operator_budget = operator_budget
        runtime.update_batch_sizes = lambda: None
    try:
        yield
    finally:
        vars(runtime).pop("update_batch_sizes", None)
        runtime.update_batch_sizes()


def _job(ctx, build, tables, operator_budget):
    with cramped(ctx, operator_budget):
        dataset = build(*(share(ctx, table) for table in tables))
        found = dataset.collect(root=0)
        assert ctx.rank or found.schema == dataset.schema
        return found, dataset.explain()


def run(session, build, *tables, operator_budget=None):
    found, _ = session.run(_job, build, tables, operator_budget)[0]
    found.validate(full=True)
    return found


def explained(session, build, *tables, operator_budget=None):
    return session.run(_job, build, tables, operator_budget)[0]


def ask(sql, **tables):
    connection = pytest.importorskip("duckdb").connect(config={"threads": 1})
    for name, table in tables.items():
        connection.register(name, table)
    return pa.table(connection.sql(sql))


def rows(table):
    """As tuples that compare as keys do, with floats rounded."""

    def canonical(value):
        if isinstance(value, float):
            return "nan" if math.isnan(value) else float(f"{value + 0.0:.9g}")
        return repr(value) if isinstance(value, list | dict) else value

    columns = ([canonical(value) for value in column.to_pylist()] for column in table.columns)
    return list(zip(*columns, strict=True))


def assert_same_rows(found, wanted):
    assert found.column_names == wanted.column_names
    assert Counter(rows(found)) == Counter(rows(wanted))
