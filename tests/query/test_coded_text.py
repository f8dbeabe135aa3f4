"""Random plans over plain, coded and mixed batches, on any ranks and budgets, against pyarrow."""

import os
import random
import subprocess
import sys
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from tests import coded, oracle, plans
from tests.io.parquet.kernels import kernels_from


@dataclass(frozen=True)
class Case:
    """One draw of two tables, their codings, and the budget."""

    seed: int
    left: pa.Table
    right: pa.Table
    codings: tuple[str, str]
    operator_budget: int | None


def draw(name):
    pick = random.Random(name).choice
    seed = pick(range(2**32))
    rng = np.random.default_rng(seed)

    def text(rows, type):
        numbers = rng.integers(pick([0, 0, 2]), pick([4, 30, 400]), rows).tolist()
        values = [("é" * (n % 7) + str(n)) * (n > 0) for n in numbers]
        return pa.array(values, pa.string(), rng.random(rows) < pick([0, 0.1, 0.1, 1])).cast(type)

    def table(rows, number):
        keys = {"a": text(rows, pa.string()), "b": text(rows, pa.large_binary())}
        return pa.table(
            {**keys, number: np.arange(rows), f"{number}_text": text(rows, pa.string())}
        )

    left_rows, right_rows = pick([(500, 60), (60, 500), (220, 220), (300, 0)])
    codings = pick(coded.CODINGS[1:]), pick(coded.CODINGS)
    left, right = table(left_rows, "v"), table(right_rows, "w")
    return Case(seed, left, right, codings, pick([None, 4096, 16384]))


@pytest.fixture
def cases(request):
    """Each test, device and number of ranks gets other cases."""
    count = int(os.environ.get("SPANMEM_TEST_CASES", 3))
    return [draw(f"{request.node.name} {number}") for number in range(count)]


def datasets(ctx, case):
    sides = zip((case.left, case.right), case.codings, strict=True)
    return [coded.dataset(ctx, data, coding, case.seed) for data, coding in sides]


def collect(ctx, case, build):
    with plans.cramped(ctx, case.operator_budget):
        return build(*datasets(ctx, case)).collect(root=0)


def run(session, case, build):
    found = session.run(collect, case, build)[0]
    found.validate(full=True)
    return found


def test_filter_concat_and_persist(session, cases):
    def build(left, right):
        both = sm.concat([left.select("a", "b"), right.select("a", "b")]).persist()
        return both.filter(lambda t: (t["a"] >= "é") | t["b"].is_in([b"", None]))

    for case in cases:
        both = pa.concat_tables([case.left.select(["a", "b"]), case.right.select(["a", "b"])])
        listed = pc.is_in(both["b"], pa.array([b"", None], pa.large_binary()))
        wanted = both.filter(pc.or_kleene(pc.greater_equal(both["a"], "é"), listed))
        assert run(session, case, build).equals(wanted)


@pytest.mark.parametrize("keys", [["a"], ["b", "a"]], ids="+".join)
def test_group_by_and_distinct(session, cases, keys):
    aggregates = [("v", "sum"), ("v_text", "min"), ("v_text", "count")]
    aggregates.append(("v_text", "count_distinct"))
    named = {f"{column}_{function}": (column, function) for column, function in aggregates}
    for case in cases:
        found = run(session, case, lambda left, _: left.group_by(keys).agg(**named))
        plans.assert_same_rows(found, case.left.group_by(keys).aggregate(aggregates))
        first_rows = case.left.group_by(keys).aggregate([("v", "min")])["v_min"]
        found = run(session, case, lambda left, _: left.distinct(keys, "first"))
        plans.assert_same_rows(found, case.left.take(first_rows))


@pytest.mark.parametrize("order", [{"a": False}, {"b": True, "a": False}], ids="+".join)
def test_sort_and_head(session, cases, order):
    keys, descending = list(order), list(order.values())
    for case in cases:
        ways = [(key, "descending" if down else "ascending") for key, down in order.items()]
        wanted = case.left.sort_by(ways)
        assert run(session, case, lambda left, _: left.sort(keys, descending)).equals(wanted)
        found = run(session, case, lambda left, _: left.sort(keys, descending).head(9))
        assert found.equals(wanted[:9])


def test_top_k_drops_coded_rows_by_its_bound(ctx, cases, monkeypatch):
    monkeypatch.setattr("spanmem.query.physical.limit._MIN_CANDIDATES", 0)
    for case in cases:
        found = collect(ctx, case, lambda left, _: left.sort(["b", "a"], [True, False]).head(9))
        assert found.equals(case.left.sort_by([("b", "descending"), ("a", "ascending")])[:9])


@pytest.mark.parametrize("keys", [["a"], ["b", "a"]], ids="+".join)
@pytest.mark.parametrize(
    ("how", "arrow_name"),
    [("inner", "inner"), ("full", "full outer"), ("semi", "left semi"), ("anti", "left anti")],
)
def test_join(session, cases, keys, how, arrow_name):
    for case in cases:
        found = run(session, case, partial(sm.Dataset.join, on=keys, how=how))
        wanted = case.left.join(case.right, keys, join_type=arrow_name, right_suffix="_right")
        plans.assert_same_rows(found, wanted.select(found.column_names))


@pytest.mark.parametrize("keys", [["a"], ["b", "a"]], ids="+".join)
def test_join_with_nulls_equal(session, cases, keys):
    def filled(table):
        columns = {key: table[key].fill_null(pa.scalar("null", table[key].type)) for key in keys}
        return pa.table({**columns, table.column_names[2]: table[2]})

    for case in cases:
        found = run(session, case, partial(sm.Dataset.join, on=keys, nulls_equal=True))
        wanted = filled(case.left).join(filled(case.right), keys, join_type="inner")
        plans.assert_same_rows(found.select(["v", "w"]), wanted.select(["v", "w"]))


def test_a_shuffle_gives_the_rows_of_each_partition_in_turn(session, cases):
    for case in cases:
        homes = oracle.partitions_of(case.left, ["a", "b"], 8)
        found = run(session, case, lambda left, _: left.shuffle(["a", "b"], 8))
        assert found.equals(case.left.take(np.argsort(homes, kind="stable")))


@pytest.mark.kernels
def test_a_scan_leaves_text_plain_if_one_entry_would_swell_its_budget(ctx, tmp_path):
    numbers = np.random.default_rng(0).integers(0, 50, 20_000)
    tags = [f"tag {number}" for number in range(50)]
    entries = {"even": tags, "long": [tag * 30 for tag in tags], "uneven": [*tags[1:], "x" * 250]}
    data = pa.table({name: pa.array(own).take(numbers) for name, own in entries.items()})
    pq.write_table(data, tmp_path / "a.parquet")
    with kernels_from(0):
        (table,) = sm.read_parquet(tmp_path / "a.parquet").iter_batches()
    assert coded.coded_columns(table) == ["even", "long"]
    assert table.record_batches()[0].nbytes < 1.1 * data.nbytes
    assert table.to_arrow().equals(data)


@pytest.mark.kernels
def test_uniting_the_dictionaries_of_files_imports_no_pandas(tmp_path):
    for name, entries in enumerate([["a", "b"], ["b", "c"], [None, None]]):
        text = pa.array(entries * 10_000, pa.string())
        pq.write_table(pa.table({"text": text}), tmp_path / f"{name}.parquet")
    program = """if True:
        import sys, spanmem as sm
        from spanmem.io.parquet.reader import budget, source
        budget.KERNELS_FROM_BYTES["cpu"], source.MAX_JOINED_FILES = 0, 1
        with sm.init(device="cpu"):
            (table,) = sm.read_parquet(sys.argv[1]).iter_batches(60_000)
            assert table.as_one_batch().dictionary(0).rows == 4
        assert "pandas" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
