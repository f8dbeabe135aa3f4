"""A group-by of many columns, which share their launches, against DuckDB."""

from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from spanmem.device.kernels.module import KernelModule
from tests import plans

NUMBERS = ["sum", "count", "min", "max", "mean", "var", "std"]
FUNCTIONS = {
    pa.float64(): NUMBERS,
    pa.int8(): NUMBERS,
    pa.uint32(): ["sum", "max"],
    pa.decimal128(25, 2): ["sum", "mean", "min"],
    pa.bool_(): ["count", "max"],
    pa.date32(): ["min"],
    pa.string(): ["max"],
}
IN_SQL = {"var": "var_samp", "std": "stddev_samp"}


def wide_table(rows, each):
    """Make ``each`` columns of every type, interleaved, with no nulls, some or only nulls."""
    rng = np.random.default_rng(0)
    columns = {"k": pa.array(rng.integers(0, 37, rows))}
    for number in range(each):
        for kind, type in enumerate(FUNCTIONS):
            is_null = rng.random(rows) < [0, 0.4, 0, 1][number % 4]
            values = pa.array(rng.integers(0, 100, rows), pa.int32(), mask=is_null)
            columns[f"c{kind}_{number}"] = values.cast(type)
    return pa.table(columns)


def numbers_as_floats(row):
    return [float(value) if isinstance(value, Decimal) else value for value in row]


@pytest.mark.parametrize("keys", [["k"], []])
@pytest.mark.parametrize(("rows", "operator_budget"), [(0, None), (301, None), (301, 1 << 17)])
def test_every_aggregate_of_every_column(session, keys, rows, operator_budget):
    table = wide_table(rows, 9)
    wanted = {
        f"{field.name}_{function}": (field.name, function)
        for field in list(table.schema)[1:]
        for function in FUNCTIONS[field.type]
    }
    found = plans.run(
        session, lambda ds: ds.group_by(keys).agg(**wanted), table, operator_budget=operator_budget
    )
    selected = [f"{IN_SQL.get(function, function)}({name})" for name, function in wanted.values()]
    query = f"select {', '.join(keys + selected)} from t group by all order by 1"
    answer = duckdb.from_arrow(table).query("t", query).fetchall()
    assert found.column_names == keys + list(wanted)
    ours = (found.sort_by("k") if keys else found).to_pylist()
    for row, right in zip(ours, answer, strict=True):
        assert numbers_as_floats(row.values()) == pytest.approx(numbers_as_floats(right))


def test_the_column_whose_sum_overflows_is_named(ctx):
    columns = {f"c{number}": [2**62, 2**62 if number == 11 else 1] for number in range(20)}
    sums = {name: (name, "sum") for name in columns}
    with pytest.raises(OverflowError, match="the sum of column 'c11' does not fit"):
        sm.from_arrow(columns).group_by([]).agg(**sums).collect()


def test_launches_do_not_grow_with_the_columns_of_a_batch(ctx, monkeypatch):
    launched, run = [], KernelModule.run
    monkeypatch.setattr(KernelModule, "run", lambda *a, **k: launched.append(a[2]) or run(*a, **k))

    def launches(columns):
        values = {f"c{number}": np.arange(50.0) + number for number in range(columns)}
        rows = sm.from_arrow({"k": np.arange(50) % 5, **values})
        launched.clear()
        found = rows.group_by("k").agg(**{name: (name, "mean") for name in values}).collect()
        assert sorted(found[-1].to_pylist()) == [columns + 21.5 + key for key in range(5)]
        return len(launched)

    assert 0 < launches(400) == launches(40)
