"""Scans skip the row groups that their filters rule out, and never one with a passing row."""

import math
import random
from datetime import date, datetime
from decimal import Decimal
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.io.opening import open_parquet
from spanmem.query.expr.nodes import Call, Literal, column
from spanmem.query.functions.evaluation import evaluate
from spanmem.query.physical.key_filter import KeyFilter
from spanmem.query.physical.scans.pruning import sifting
from spanmem.query.physical.scans.pruning.pruned_read import PrunedRead
from spanmem.query.physical.scans.pruning.statistics import (
    groups_that_may_join,
    groups_that_may_pass,
)
from spanmem.query.physical.task_context import TaskContext

pl = pytest.importorskip("polars")

VALUES = {
    "integer": (pa.int64(), [-(1 << 63), -1, 0, 1, (1 << 53) + 1, (1 << 63) - 1]),
    "unsigned": (pa.uint64(), [0, 1, 7, 1 << 63, (1 << 64) - 1]),
    "decimal": (pa.decimal128(9, 2), [Decimal(text) for text in ("-1.5", "0", "0.01", "1", "7")]),
    "float": (pa.float64(), [-math.inf, -1.5, -0.0, 0.0, 0.1, math.inf, math.nan]),
    "text": (pa.large_string(), ["", "a", "a\0", "ab", "z", "é"]),
    "day": (pa.date32(), [date(1969, 12, 31), date(1970, 1, 1), date(2024, 2, 29)]),
    "time": (pa.timestamp("us"), [datetime(1969, 1, 1), datetime(2024, 1, 1, microsecond=1)]),
    "flag": (pa.bool_(), [False, True]),
}
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
GROUP_ROWS = 2


def holds(function, *arguments, options=()):
    return Call(function, arguments, pa.bool_(), options)


def random_condition(rng, schema, depth):
    if depth and rng.random() < 0.6:
        function = rng.choice(["and", "or", "not"])
        count = 1 if function == "not" else 2
        return holds(function, *(random_condition(rng, schema, depth - 1) for _ in range(count)))
    name = rng.choice(list(VALUES))
    (type, values), own = VALUES[name], column(schema, name)
    if name in ("integer", "decimal") and rng.random() < 0.3:
        type, values = pa.decimal128(12, 3), [Decimal("0.005"), Decimal("1.000"), Decimal("-1.5")]
        kind = "comparison"
    else:
        kind = rng.choice(["comparison"] * 3 + ["traced", "in", "traced in", "null"])
    a = Literal(pa.scalar(rng.choice(values), type))
    listed = Literal(pa.scalar(rng.sample([*values, None], 2), pa.list_(type)))
    if name == "flag":
        return own
    return {
        "comparison": holds(rng.choice(COMPARISONS), *rng.sample([own, a], 2)),
        "traced": holds("column." + rng.choice(COMPARISONS), own, a),
        "in": holds("is_in", own, listed, options=rng.choice([(), (True,)])),
        "traced in": holds("column.is_in", own, listed),
        "null": holds(rng.choice(["is_null", "is_not_null"]), own),
    }[kind]


def test_no_row_group_with_a_passing_row_is_pruned(ctx, tmp_path):
    rng = random.Random(0)
    columns = {
        name: pa.array(rng.choices([*values, None, None], k=120), type)
        for name, (type, values) in VALUES.items()
    }
    rows = pa.table(columns)
    for number, has_statistics in enumerate([True, False, True]):
        path, part = tmp_path / f"{number}.parquet", rows[40 * number :][:40]
        pq.write_table(part, path, row_group_size=GROUP_ROWS, write_statistics=has_statistics)
    source, batch = open_parquet(tmp_path), sm.Table.from_arrow(rows).as_one_batch()
    groups, pruned = source.plan.row_groups, 0
    for _ in range(250):
        condition = random_condition(rng, rows.schema, depth=2)
        flags = evaluate([condition], rows.schema, batch)
        table = sm.Table.from_record_batches(ctx.runtime, pa.schema({"x": pa.bool_()}), [flags])
        passing = np.flatnonzero(table.to_arrow()["x"].fill_null(False).to_numpy())
        kept = groups_that_may_pass(source, groups, condition)
        assert {groups[row // GROUP_ROWS] for row in passing} <= set(kept), condition
        pruned += len(groups) - len(kept)
    assert pruned > 250 * len(groups) // 5


@pytest.fixture
def ordered(tmp_path):
    """A file of 100 row groups, in the order of ``key``. Only the 51st has the ``mark`` 5."""
    key = np.arange(1000)
    mark = np.where(key == 505, 5, key % 2 * 10)
    path = tmp_path / "ordered.parquet"
    rows = pa.table({"key": key, "mark": mark, "a": key * 2, "b": key * 3, "c": key * 4})
    pq.write_table(rows, path, row_group_size=10)
    return path


def test_a_plan_says_what_was_skipped(ctx, ordered):
    some = sm.read_parquet(ordered).filter(lambda t: (t["key"] >= 15) & (t["key"] < 32))
    assert some.collect()["key"].to_pylist() == list(range(15, 32))
    assert "skipped 97 of 100 row groups by statistics" in some.explain()


def test_folders_absent_columns_and_other_scales_are_pruned(ctx, tmp_path):
    prices = [None, pa.array([Decimal("1.5")]), pa.array([Decimal("1.25")])]
    for year, price in zip([2022, 2023, 2024], prices, strict=True):
        (tmp_path / f"year={year}").mkdir()
        rows = {"n": [year]} | ({} if price is None else {"price": price})
        pq.write_table(pa.table(rows), tmp_path / f"year={year}" / "a.parquet")
    for condition, years in (
        (lambda t: t["year"] == 2023, [2023]),
        (lambda t: t["price"] > Decimal("1.3"), [2023]),
        (lambda t: t["price"].is_null(), [2022]),
    ):
        some = sm.read_parquet(tmp_path).filter(condition)
        assert some.collect()["n"].to_pylist() == years
        assert "skipped 2 of 3 row groups" in some.explain()


def write_ipc(rows, path):
    with pa.ipc.new_file(path, rows.schema) as writer:
        writer.write(rows)


@pytest.mark.parametrize(
    ("read", "write"), [(sm.read_csv, pyarrow.csv.write_csv), (sm.read_ipc, write_ipc)]
)
def test_other_formats_are_pruned_by_their_folders(ctx, tmp_path, read, write):
    for year in (2022, 2023, 2024):
        (tmp_path / f"year={year}").mkdir()
        write(pa.table({"n": [year, 0]}), tmp_path / f"year={year}" / "a")
    rows = read(tmp_path)
    (tmp_path / "year=2022" / "a").unlink()
    some = rows.filter(lambda t: (t["year"] > 2022) & (t["n"] > 0))
    assert some.collect()["n"].to_pylist() == [2023, 2024]
    assert "skipped 1 of 3 files" in some.explain()
    assert rows.filter(lambda t: t["year"] > 2024).count() == 0


@pytest.mark.parametrize("use_statistics", [True, False])
def test_polars_may_forbid_the_use_of_statistics(ctx, ordered, use_statistics):
    some = pl.scan_parquet(ordered, use_statistics=use_statistics).filter(pl.col("key") < 5)
    with sm.polars.Engine(fallback=False) as engine:
        assert len(some.collect(engine=engine)) == 5
        assert ("skipped 99 of 100" in engine.explain(some)) == use_statistics


def test_ranks_may_prune_by_values_of_their_own(device, sessions, ordered):
    def job(ctx):
        low = 300 * ctx.rank
        some = sm.read_parquet(ordered).filter(lambda t: t["key"] >= low)
        return some.group_by().agg(n=("key", "count")).collect()["n"].to_pylist()

    assert sessions(device, 2).run(job) == [[1000]] * 2  # Rank 1 has the keys from 500.


@pytest.mark.parametrize(
    ("type", "stored", "low", "high", "kept"),
    [
        (pa.int32(), [1, 2, 3, None], 2, 9, [1, 2]),
        (pa.int32(), [1, 2], 1, 0, []),
        (pa.date32(), [1, 2, 3], 2, 2, [1]),
        (pa.timestamp("s"), [1, 2, 3], 2, 2, [1]),
        (pa.decimal128(5, 2), [Decimal("0.02"), Decimal(2)], 2, 2, [0]),
        (pa.uint64(), [1, (1 << 64) - 1], -1, 1, [0, 1]),
    ],
    ids=str,
)
def test_a_range_of_keys_is_in_the_integers_of_the_column(tmp_path, type, stored, low, high, kept):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"k": pa.array(stored, type)}), path, row_group_size=1)
    source = open_parquet(path, schema={"k": type})
    groups = groups_that_may_join(source, source.plan.row_groups, KeyFilter("k", low, high))
    assert [group.number for group in groups] == kept


def test_a_join_prunes_its_other_side(ctx, ordered):
    few = sm.from_arrow(pa.table({"key": [503, 517]}))
    joined = sm.read_parquet(ordered).join(few, on="key")
    assert sorted(joined.collect()["a"].to_pylist()) == [1006, 1034]
    assert "skipped 98 of 100 row groups by runtime filters" in joined.explain()


def test_a_key_filter_may_come_while_the_scan_runs(ctx, tmp_path):
    late = ctx.runtime.cores.count + 8  # beyond what the threads have read ahead
    for number in range(late + 2):
        pq.write_table(pa.table({"key": [number]}), tmp_path / f"{number}.parquet")
    key_filters = []
    read = PrunedRead(TaskContext(ctx, 1), open_parquet(tmp_path), None, key_filters, False)
    found = []
    for _, table in read.tables():
        found += table.to_arrow()["key"].to_pylist()
        key_filters[:] = [KeyFilter("key", late, late)]
    assert found[0] == 0 and found[-1] == late and late - 1 not in found


@pytest.fixture
def sifted_groups():
    """Sift scans of any size, and yield the number of row groups in each round."""
    counts, original = [], sifting._with_passing_rows

    def counted(task, source, groups, tests):
        counts.append(len(groups))
        return original(task, source, groups, tests)

    with (
        patch.dict(sifting.MIN_SAVED_BYTES, cpu=0, cuda=0),
        patch.object(sifting, "_with_passing_rows", counted),
    ):
        yield counts


def test_other_columns_are_decoded_only_where_a_row_passes(ctx, ordered, sifted_groups):
    footer, data = pq.read_metadata(ordered), bytearray(ordered.read_bytes())
    for group in set(range(100)) - {50}:
        start = footer.row_group(group).column(2).dictionary_page_offset
        data[start : start + 20] = b"\xff" * 20
    ordered.write_bytes(data)
    some = sm.read_parquet(ordered).filter(lambda t: t["mark"] == 5)
    assert some.collect()["a"].to_pylist() == [1010]
    assert "skipped 99 of 100 row groups with no passing row" in some.explain()
    assert all(later > earlier for earlier, later in pairwise(sifted_groups[:-1]))


def test_a_filter_that_leaves_rows_everywhere_costs_one_small_round(ctx, ordered, sifted_groups):
    some = sm.read_parquet(ordered).filter(lambda t: t["mark"] == 10)
    assert some.collect().num_rows == 499
    assert sifted_groups == [4]


def test_the_keys_of_a_join_sift_its_other_side(ctx, ordered, sifted_groups):
    few = sm.from_arrow(pa.table({"key": [3, 500, 997, -1]})).filter(lambda t: t["key"] > 0)
    joined = sm.read_parquet(ordered).join(few, on="key")
    assert sorted(joined.collect()["a"].to_pylist()) == [6, 1000, 1994]
    assert "skipped 97 of 100 row groups with no passing row" in joined.explain()


def test_a_count_reads_only_footers(device, sessions, ordered):
    data = bytearray(ordered.read_bytes())
    footer_bytes = int.from_bytes(data[-8:-4], "little") + 8
    data[4:-footer_bytes] = bytes(len(data) - footer_bytes - 4)
    ordered.write_bytes(data)
    assert sessions(device, 2).run(lambda ctx: sm.read_parquet(ordered).count()) == [1000] * 2
