"""A dataset's functions become expressions where they can, and give the same results either way."""

import contextlib
import functools
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from tests import plans, samples, traced_cases

ROWS = pa.table({"k": np.arange(1000) % 37, "v": np.arange(1000), "s": list(map(str, range(1000)))})


def is_traced(ds):
    return "function" not in ds.explain()


@pytest.mark.parametrize("family", traced_cases.FAMILIES)
def test_an_expression_gives_what_the_columns_own_operators_give(ctx, family):
    traced = 0
    for case in traced_cases.cases(ctx, family):
        ds = sm.from_arrow(case.rows)
        try:
            wanted = case.function(sm.Table.from_arrow(case.rows)).to_arrow()
        except (OverflowError, ValueError) as error:
            with pytest.raises(type(error)) as raised:
                ds.with_columns(made=case.function).collect()
            assert str(raised.value) == str(error), case.name
            continue
        ds = ds.with_columns(made=case.function).select("made")
        found = ds.collect()["made"]
        assert traced_cases.listed(found) == traced_cases.listed(wanted), case.name
        assert found.type == wanted.type, case.name
        traced += is_traced(ds)
    assert traced >= 10


@pytest.mark.parametrize("type", [*samples.FLAT, *samples.NESTED], ids=str)
def test_columns_of_any_type_are_traced_or_called(ctx, type):
    rows = samples.table(0, [type, type, pa.bool_()], 20).rename_columns(["a", "b", "c"])
    ds, table = sm.from_arrow(rows), sm.Table.from_arrow(rows)
    value = rows["a"][4]
    for function in (
        lambda t: t["a"].is_null(),
        lambda t: t["a"].fill_null(t["b"]),
        lambda t: sm.where(t["c"], t["a"], None),
        lambda t: t["a"] == t["b"],
        lambda t: t["a"] == value,
        lambda t: t["a"].is_in(rows["a"][:5]),
        lambda t: t["a"].cast(pa.large_string()),
    ):
        try:
            wanted = function(table).to_arrow()
        except (TypeError, ValueError, OverflowError, pa.ArrowException):
            continue
        found = ds.with_columns(made=function).collect()["made"]
        assert found.type == wanted.type
        assert traced_cases.listed(found) == traced_cases.listed(wanted)


def test_explain_shows_expressions(ctx):
    ds = sm.from_arrow(ROWS).with_columns(w=lambda t: 1 - t["v"] / 2, unused=lambda t: -t["v"])
    ds = ds.filter(lambda t: t["k"].is_in({3, 1, 2}) & ~t["s"].like("1%")).select("w")
    assert ds.explain().splitlines() == [
        "select 1.0 - v / 2 as w",
        "  filter k in [1, 2, 3] and not like(s, '1%')",
        "    from arrow: k, v, s",
    ]


def test_a_function_sees_old_values_and_earlier_new_columns(ctx):
    ds = sm.from_arrow(ROWS[:3]).with_columns(
        v=lambda t: t["v"] + 10,
        one=1,
        a=lambda t: t["v"] + t["one"],
        s=lambda t: t["a"] * t["v"],
        b=lambda t: t["s"],
    )
    wanted = {"k": [0, 1, 2], "v": [10, 11, 12], "s": [0, 2, 6], "one": [1] * 3, "a": [1, 2, 3]}
    assert is_traced(ds) and ds.collect() == pa.table(wanted | {"b": ["0", "1", "2"]})


def test_only_the_columns_and_row_groups_that_are_needed_are_read(ctx, tmp_path):
    path = tmp_path / "f.parquet"
    pq.write_table(ROWS, path, row_group_size=100, compression="none")
    footer, data = pq.read_metadata(path), bytearray(path.read_bytes())
    for group in range(10):
        for index in range(3) if group != 4 else [2]:
            chunk = footer.row_group(group).column(index)
            start, size = chunk.dictionary_page_offset, chunk.total_compressed_size
            data[start : start + size] = b"\xff" * size
    path.write_bytes(data)

    ds = sm.read_parquet(path).with_columns(twice=lambda t: 2 * t["k"]).sort("k")
    some = ds.filter(lambda t: (t["v"] >= 410) & (t["v"] < 413))
    assert some.group_by().agg(n=("twice", "sum")).collect()["n"].to_pylist() == [2 * (3 + 4 + 5)]
    assert sm.read_parquet(path).with_columns(w=lambda t: t["v"] + 1).count() == 1000


def caught(t):
    try:
        return t["v"].cast("int8").cast("int64")
    except OverflowError:
        return t["v"] * 0


def hidden(t):
    size = 0
    with contextlib.suppress(BaseException):
        size = len(t)
    return t["v"] + size


def on_a_thread(t):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(caught, t).result()


OPAQUE = {
    "values": lambda t: t["v"].values + 1,
    "length": lambda t: t["v"] + len(t),
    "a column's length": lambda t: t["v"] + len(t["k"] + 1),
    "rows": lambda t: t["v"] + t.num_rows,
    "truth": lambda t: t["v"] if t else t["k"],
    "size": lambda t: t["v"] + sys.getsizeof(t["v"]) // 8000,
    "text": lambda t: t["v"] + len(repr(t["v"])),
    "to_arrow": lambda t: t["v"] + sum(t["k"].to_arrow().to_pylist()),
    "capsule": lambda t: t["v"] + pa.table(t).num_rows,
    "names": lambda t: t[t.column_names[1]],
    "schema": lambda t: t[t.schema[1].name],
    "another table": lambda t: t["v"] + sm.Table.from_arrow({"x": t["k"]})["x"],
    "a foreign condition": lambda t: sm.where(sm.Table.from_arrow(t)["k"] > 3, t["v"], 0),
    "is_in a column": lambda t: t["v"].is_in(t["k"]),
    "a caught error": caught,
    "a hidden length": hidden,
    "another thread": on_a_thread,
    "too deep": lambda t: sum([t["v"]] * 150, t["k"]),
    "too large": lambda t: functools.reduce(lambda x, _: x + x, range(40), t["v"]),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_what_looks_at_rows_in_another_way_is_called_for_each_batch(ctx, name):
    ds = sm.from_arrow(ROWS).with_columns(made=OPAQUE[name]).select("made")
    wanted = sm.Table.from_arrow({"made": OPAQUE[name](sm.Table.from_arrow(ROWS))}).to_arrow()
    assert not is_traced(ds)
    assert ds.collect() == wanted


def test_a_column_that_is_kept_from_another_call_is_not_traced(ctx):
    kept = []
    ds = sm.from_arrow(ROWS).filter(lambda t: kept.append(t["v"]) or t["v"] > 0)
    with pytest.raises(ValueError, match="differ in length"):
        ds.with_columns(w=lambda t: t["v"] + kept[0]).collect()
    with pytest.raises(ValueError, match="0 values for 999 rows"):
        ds.with_columns(w=lambda t: kept[0]).collect()


def test_a_filter_guards_the_operators_after_it(ctx):
    ds = sm.from_arrow(ROWS)
    small = ds.join(sm.from_arrow({"v": [1, 2]}), "v", "semi")
    for guarded in (small, ds.filter(lambda t: t["v"].is_in([1, 2]))):
        assert guarded.filter(lambda t: t["v"].cast("int8") > 1).count() == 1
        assert guarded.filter(lambda t: t["v"] * 2**61 > 0).count() == 2


def test_a_function_may_use_its_ranks_own_values(pair):
    def job(ctx):
        shuffled = plans.share(ctx, ROWS).shuffle("k")
        own = {k for table in shuffled.iter_batches() for k in table["k"].to_arrow().to_pylist()}
        texts = {str(number) for number in range(900)}  # whose order differs between processes
        ds = shuffled.filter(lambda t: t["s"].is_in(texts)).filter(lambda t: t["k"].is_in(own))
        ranks = ds.with_columns(rank=ctx.rank).collect()["rank"].to_pylist()
        return ds.count(), set(ranks), re.findall(r"filter \w|shuffle", ds.explain())

    for count, ranks, steps in pair.run(job):
        assert (count, ranks, steps) == (900, {0, 1}, ["filter k", "shuffle", "filter s"])


def test_polars_is_not_needed():
    program = """
import sys
sys.modules["polars"] = None
import spanmem as sm
ds = sm.from_arrow({"k": [1, 2, None], "x": [0.5, 1.5, 2.5], "s": ["a", "b", "c"]})
ds = ds.filter(lambda t: ((t["k"] > 1) | t["k"].is_null()) & ~(t["s"] == "a") & (t["x"] > 1))
print(ds.with_columns(k=lambda t: t["k"].fill_null(7) * 2).collect()["k"].to_pylist())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[4, 14]\n", done.stderr
