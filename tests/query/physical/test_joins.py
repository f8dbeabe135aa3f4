"""Joins with residual predicates, inequalities or no keys, on either build side, against DuckDB."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from spanmem.query import actions
from spanmem.query.expr.nodes import ColumnRef
from spanmem.query.expr.traversal import conjunction
from spanmem.query.functions.registry import call
from spanmem.query.logical.join import Join, JoinColumn, JoinSpec, Residual
from spanmem.query.physical.join import hash_join
from spanmem.query.planning import physical_plan
from tests import plans

pytestmark = pytest.mark.kernels

KINDS = ["inner", "left", "right", "full", "semi", "anti"]
FUNCTIONS = {"<": "less", "<=": "less_equal", ">": "greater", "<>": "not_equal"}


def side(prefix, rows, keys, seed):
    """Keys k and j, values x and w, and text. All but the row number may be null."""
    rng = np.random.default_rng(seed)

    def sparse(values):
        return pa.array(values, mask=rng.random(rows) < 0.1)

    x = rng.integers(0, 1000, rows)
    columns = {
        "k": sparse(keys(rng, rows)),
        "j": sparse(rng.integers(-1, 2, rows).astype("int8")),
        "x": sparse(x),
        "w": sparse(x + rng.integers(0, 30, rows)),
        "t": sparse([f"row {row}" for row in range(rows)]),
        "n": np.arange(rows),
    }
    return pa.table({prefix + name: values for name, values in columns.items()})


KEYS = {
    "dense": lambda rng, rows: rng.integers(-50, 300, rows),
    "unique": lambda rng, rows: rng.permutation(rows) * 3,
    "sparse": lambda rng, rows: rng.integers(-50, 300, rows) << 40,
    "extreme": lambda rng, rows: rng.choice([-(2**63), 2**63 - 1, *range(60)], rows),
}


def joined(how, keys, conditions, nulls_equal=False):
    """The function that joins two datasets, and the SQL of the same rows."""

    def build(left, right):
        sides = left.schema, right.schema
        names = [[prefix + key for key in keys] for prefix in "ab"]
        spec = JoinSpec.of(sides, names, False, how, "", nulls_equal)
        if conditions:
            used = dict.fromkeys(name for a, _, b in conditions for name in (a, b))
            columns = [JoinColumn(n, (n, None) if n[0] == "a" else (None, n)) for n in used]
            tests = [
                call(FUNCTIONS[sign], ColumnRef(a, pa.int64()), ColumnRef(b, pa.int64()))
                for a, sign, b in conditions
            ]
            spec = replace(spec, residual=Residual(conjunction(tests), tuple(columns)))
        return left.with_plan(Join(left.plan, right.plan, spec))

    equal = "is not distinct from" if nulls_equal else "="
    tests = [f"a.a{key} {equal} b{key}" for key in keys] + [" ".join(each) for each in conditions]
    return build, f"select * from a {how} join b on {' and '.join(tests) or 'true'}"


def check(session, query, a, b, operator_budget=None):
    build, sql = query
    found = plans.run(session, build, a, b, operator_budget=operator_budget)
    plans.assert_same_rows(found, plans.ask(sql, a=a, b=b))


@pytest.mark.parametrize("how", KINDS)
@pytest.mark.parametrize("keys", KEYS)
def test_integer_keys(sessions, device, how, keys):
    for left_rows, right_rows in (1500, 400), (400, 1500):
        a, b = side("a", left_rows, KEYS[keys], 1), side("b", right_rows, KEYS[keys], 2)
        for names, conditions, nulls_equal in [
            ("k", [], False),
            ("kj", [], True),
            ("k", [("ax", "<", "bx")], False),
        ]:
            check(sessions(device, 1), joined(how, names, conditions, nulls_equal), a, b)


@pytest.mark.parametrize("how", KINDS)
def test_residuals_on_any_ranks_and_out_of_core(session, how):
    a, b = side("a", 900, KEYS["dense"], 3), side("b", 700, KEYS["dense"], 4)
    for names in "k", "t":
        query = joined(how, names, [("ax", "<>", "bx"), ("aw", ">", "bx")])
        check(session, query, a, b, operator_budget=1 << 14)


@pytest.mark.parametrize("how", KINDS)
def test_inequalities_and_cross_joins(pair, how):
    band = [("ax", "<=", "bx"), ("bx", "<", "aw")]
    for left_rows, right_rows, conditions, budget in [
        (700, 300, band, None),
        (300, 700, [("ax", "<", "bw"), ("aw", ">", "bx")], None),
        (700, 600, band, 1 << 14),
        (270, 260, [("ax", ">", "bw")], None),
        (40, 7, [("ax", "<>", "bw")], None),
        (40, 7, [], None),
        (40, 0, band, None),
    ]:
        a, b = side("a", left_rows, KEYS["dense"], 5), side("b", right_rows, KEYS["dense"], 6)
        check(pair, joined(how, "", conditions), a, b, budget)


def test_a_band_join_tests_few_pairs_beyond_its_result(ctx, monkeypatch):
    tested, selection = [], hash_join.selection
    monkeypatch.setattr(
        hash_join, "selection", lambda *args: tested.append(args[-1].rows) or selection(*args)
    )
    x = np.random.default_rng(0).permutation(50_000)
    a, b = sm.from_arrow({"ax": x, "aw": x + 2}), sm.from_arrow({"bx": x})
    build, _ = joined("inner", "", [("ax", "<=", "bx"), ("bx", "<=", "aw")])
    assert build(a, b).count() == sum(tested) == 3 * len(x) - 3


def test_a_selective_build_side_filters_a_scan_below_an_aggregate(ctx):
    facts = sm.from_arrow({"k": np.arange(100_000) % 5000, "v": np.ones(100_000, "int64")})
    wanted = sm.from_arrow({"k": np.arange(0, 5000, 100)}).filter(lambda t: t["k"] > 0)
    query = facts.group_by("k").agg(v=("v", "sum")).join(wanted, "k")
    plan = physical_plan(ctx, query.plan)
    assert actions.collect(ctx, plan, None)["v"].to_pylist() == [20] * 49
    (line,) = (line for line in plan.explain(measured=True) if "group by" in line)
    assert "49 rows" in line
