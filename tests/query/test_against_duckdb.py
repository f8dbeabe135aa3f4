"""Random tables through each operator, over types, nulls, skew, ranks and budgets."""

# ruff: noqa: B023  (each closure is used before its loop goes on)

import os
import random
from decimal import Decimal
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from tests import plans

DICTIONARY = pa.dictionary(pa.int32(), pa.string())
FAMILIES = [
    [pa.int16(), pa.int64(), pa.uint64(), pa.decimal128(20, 2), pa.float64()],
    [pa.float32(), pa.float64()],
    [pa.decimal128(10, 1), pa.decimal128(38, 3)],
    [pa.string(), pa.large_string(), pa.string_view(), DICTIONARY],
    [pa.date32(), pa.timestamp("s"), pa.timestamp("us")],
    [pa.bool_()],
]
TYPES = [type for family in FAMILIES for type in family]


class Case:
    """One draw of everything. A failing test's output ends with it."""

    def __init__(self, name):
        self.pick = random.Random(name).choice
        self.rng = np.random.default_rng(self.pick(range(2**32)))
        self.operator_budget = self.pick([None, 4096, 16384])
        self.nulls = self.pick([0, 0.1, 0.1, 0.9])
        print(name, "operator_budget", self.operator_budget)

    def types(self, *counts):
        return [self.pick(TYPES) for _ in range(self.pick(counts))]

    def table(self, types, payload="v", most=900):
        rows = self.pick([0, 1, 40, most // 2, most, most])
        spread = self.pick([3, 40, 300, 300]), self.pick([0, 0, 0.8])
        keys = {f"k{i}": values(self.rng, t, rows, spread, self.nulls) for i, t in enumerate(types)}
        print(types, rows, spread, self.nulls)
        return pa.table(
            {**keys, payload: np.arange(rows), "text": values(self.rng, pa.string(), rows)}
        )


@pytest.fixture
def cases(request):
    """Each device and number of ranks gets other cases."""
    count = int(os.environ.get("SPANMEM_TEST_CASES", 4))
    return (Case(f"{request.node.name} {number}") for number in range(count))


def values(rng, type, rows, spread=(1000, 0), null_share=0.1, least=0):
    """Number n has equal values in all types of a family. A share of the rows has number 1."""
    numbers = np.where(rng.random(rows) < spread[1], 1, rng.integers(least, spread[0], rows))
    absent = rng.random(rows) < null_share
    array = pa.array(numbers, mask=absent)
    if type in FAMILIES[3]:
        texts = pa.array(
            [("é" * (n % 40) + str(n)) * (n > 0) for n in numbers.tolist()], "string", absent
        )
        halves = texts[: rows // 2].dictionary_encode(), texts[rows // 2 :].dictionary_encode()
        return pa.chunked_array(halves) if type == DICTIONARY else texts.cast(type)
    if pa.types.is_temporal(type):
        return array.cast(pa.int32()).cast(pa.date32()).cast(type)
    if pa.types.is_decimal(type):
        return pa.array([Decimal(n) for n in numbers.tolist()], type, absent)
    if pa.types.is_floating(type):
        odd = np.where(numbers == 0, rng.choice([0.0, -0.0], rows), np.nan)
        return pa.array(np.where(numbers % 97 == 0, odd, numbers), type, absent)
    return array.cast(type)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["inner", "left", "right", "full", "semi", "anti"])
def test_join(session, how, cases):
    for case in cases:
        families = [case.pick(FAMILIES) for _ in range(case.pick([1, 1, 2]))]
        most = case.pick([(600, 150), (150, 600), (300, 300)])
        left, right = (
            case.table(list(map(case.pick, families)), *s) for s in zip("vw", most, strict=True)
        )
        keys, nulls_equal = left.column_names[:-2], case.pick([False, True])
        equal = "is not distinct from" if nulls_equal else "="
        on = " and ".join(f"l.{key} {equal} r.{key}" for key in keys)
        paired = how not in ("semi", "anti")
        columns = "v, l.text" + ", w, r.text as text_right" * paired
        wanted = plans.ask(f"select {columns} from l {how} join r on {on}", l=left, r=right)
        build = partial(sm.Dataset.join, on=keys, how=how, nulls_equal=nulls_equal)
        found = plans.run(session, build, left, right, operator_budget=case.operator_budget)
        assert found.column_names[: len(keys)] == keys
        plans.assert_same_rows(found.drop(keys), wanted)
        for key in keys:
            own = {"right": f"r.{key}", "full": f"coalesce(l.{key}, r.{key})"}.get(how, f"l.{key}")
            joined = "f left join l using (v)" + " left join r using (w)" * paired
            wrong = f"select 1 from {joined} where f.{key} is distinct from {own}"
            assert not plans.ask(wrong, f=found, l=left, r=right)


def test_group_by(session, cases):
    for case in cases:
        types, type = case.types(0, 1, 1, 2, 3), case.pick([*TYPES, *FAMILIES[0]])
        data = case.table(types, most=400)
        data = data.append_column("x", values(case.rng, type, len(data), (96, 0), case.nulls, 1))
        calls = {"count": "count(x)", "min": "min(x)", "max": "max(x)"}
        calls["count_distinct"] = "count(distinct x)"
        if type in FAMILIES[0] + FAMILIES[1] + FAMILIES[2]:
            calls |= {"sum": "sum(x)", "mean": "avg(x)", "var": "var_samp(x)", "std": "stddev(x)"}
        keys, wanted = data.column_names[: len(types)], {f"x_{f}": ("x", f) for f in calls}
        wanted |= {"n": (None, "count"), "texts": ("text", "count_distinct"), "z": ("text", "max")}
        sql = [*keys, *(f"{call} as x_{name}" for name, call in calls.items())]
        sql += ["count(*) as n", "count(distinct text) as texts", "max(text) as z"]
        found = plans.run(
            session,
            lambda ds: ds.group_by(*keys).agg(**wanted),
            data,
            operator_budget=case.operator_budget,
        )
        assert found.schema.types[: len(keys)] == types
        plans.assert_same_rows(
            found, plans.ask(f"select {', '.join(sql)} from t group by all", t=data)
        )


def test_distinct(session, cases):
    for case in cases:
        data = case.table(case.types(1, 2))
        keys, halves = data.column_names[:-2], (data[: len(data) // 3], data[len(data) // 3 :])
        first = f"select * from t qualify v = min(v) over (partition by {', '.join(keys)})"
        found = plans.run(
            session,
            lambda *both: sm.concat(both).distinct(keys, "first"),
            *halves,
            operator_budget=case.operator_budget,
        )
        plans.assert_same_rows(found, plans.ask(first, t=data))
        found = plans.run(
            session,
            lambda ds: ds.select(keys).distinct(),
            data,
            operator_budget=case.operator_budget,
        )
        plans.assert_same_rows(
            found, plans.ask(f"select distinct {', '.join(keys)} from t", t=data)
        )


def test_sort_and_head(session, cases):
    for case in cases:
        data = case.table(case.types(1, 2, 3))
        keys, n = data.column_names[:-2], case.pick([0, 7, 7, 300, 5000])
        ways = [case.pick([False, True]) for _ in keys]
        order = [f"{key} {'desc' * way} nulls last" for key, way in zip(keys, ways, strict=True)]
        wanted = plans.rows(plans.ask(f"select * from t order by {', '.join(order)}, v", t=data))
        found = plans.run(
            session, lambda ds: ds.sort(keys, ways), data, operator_budget=case.operator_budget
        )
        assert plans.rows(found) == wanted
        found = plans.run(
            session,
            lambda ds: ds.sort(keys, ways).head(n),
            data,
            operator_budget=case.operator_budget,
        )
        assert plans.rows(found) == wanted[:n]


def test_a_partitioning_that_passes_through_a_plan(session, cases):
    """Steps skip shuffles on what earlier ones claim, so a false claim would lose matches."""
    for case in cases:
        left = case.table([pa.int32(), pa.int64()], most=300)
        right = case.table([case.pick(FAMILIES[0]), pa.int64()], "w", 80).drop("text")
        how, count = case.pick(["inner", "left", "right", "full"]), case.pick([None, 1, 3, 8, 300])
        on, by = case.pick([["k0"], ["k1"], ["k1", "k0"]]), case.pick(["k0", "k1", "a", "b"])
        shift, both = case.pick([0, 0, 1]), case.pick([False, True])

        def build(a, b):
            a = a.shuffle(on, count)
            a = a.with_columns(k0=lambda t: t["k0"] + shift) if shift else a
            b = (b.shuffle(on, count) if both else b).rename({"k0": "a", "k1": "b"})
            joined = a.join(b, left_on=["k0", "k1"], right_on=["a", "b"], how=how)
            return joined.group_by(by).agg(n=(None, "count"), total=("w", "sum"))

        sql = f"""select {by}, count(*) as n, sum(w) as total
            from (select k0 + {shift} as k0, k1 from l) {how} join (select k0 a, k1 b, w from r)
            on k0 = a and k1 = b group by all"""
        found = plans.run(session, build, left, right, operator_budget=case.operator_budget)
        plans.assert_same_rows(found, plans.ask(sql, l=left, r=right))
