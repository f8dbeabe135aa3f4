import pyarrow as pa
import pytest

from spanmem.query.expr.nodes import Call, ColumnRef
from spanmem.query.expr.traversal import conjuncts
from spanmem.query.logical.nodes import (
    Aggregate,
    Distinct,
    Filter,
    Project,
    Repartition,
    RowIndex,
    Slice,
    Union,
)
from spanmem.query.logical.plan import bottom_up
from spanmem.query.optimizer.push_down_filter import push_down_filter
from tests.logical_plans import assert_rewrites, call, col, join, project, show, sort, sums


def less(name):
    return call("less", name, 5)


def both(a, b):
    return call("and", a, b)


def test_conditions_pass_projections_sorts_shuffles_and_unions(scan):
    rows = scan("ab")
    whole = Repartition(sort(Union((rows, Filter(rows, less("b")))), "b"), ("a",), None)
    made = project(whole, x="a", y=call("less", "a", "b"))
    assert_rewrites(
        push_down_filter,
        Filter(made, Call("and", (less("x"), ColumnRef("y", pa.bool_())), pa.bool_())),
        """
        Filter and(less(x, 5), y)
          Project x=a y=less(a, b)
            Repartition a
              Sort b
                Union
                  Scan a b
                  Filter less(b, 5)
                    Scan a b
        """,
        """
        Filter y
          Project x=a y=less(a, b)
            Repartition a
              Sort b
                Union
                  Filter less(a, 5)
                    Scan a b
                  Filter and(less(b, 5), less(a, 5))
                    Scan a b
        """,
    )


def test_only_conditions_on_keys_pass_groups(scan):
    assert_rewrites(
        push_down_filter,
        Filter(sums(Distinct(scan("abc"), ("a",)), "ab", s="c"), both(less("a"), less("b"))),
        """
        Filter and(less(a, 5), less(b, 5))
          Aggregate a b s=sum(c)
            Distinct a
              Scan a b c
        """,
        """
        Aggregate a b s=sum(c)
          Filter less(b, 5)
            Distinct a
              Filter less(a, 5)
                Scan a b c
        """,
    )


@pytest.mark.parametrize(
    ("how", "tested", "places"),
    [
        ("inner", "k", "left right"),
        ("inner", "a", "left"),
        ("inner", "b", "right"),
        ("left", "k", "left right"),
        ("left", "a", "left"),
        ("left", "b", "above"),
        ("right", "k", "left right"),
        ("right", "a", "above"),
        ("right", "b", "right"),
        ("full", "k", "above"),
        ("full", "a", "above"),
        ("semi", "k", "left right"),
        ("anti", "a", "left"),
    ],
)
def test_a_condition_goes_to_the_sides_of_a_join_that_get_no_nulls(scan, how, tested, places):
    plan = push_down_filter(Filter(join(scan("ka"), scan("kb"), "k", how), less(tested)))
    joined = plan.input if isinstance(plan, Filter) else plan
    nodes = {"above": plan, "left": joined.left, "right": joined.right}
    found = {place: node.predicate for place, node in nodes.items() if isinstance(node, Filter)}
    assert found == dict.fromkeys(places.split(), less(tested)), show(plan)


def test_a_condition_that_can_raise_sees_no_further_rows(scan):
    risky = call("less", call("column.multiply", "a", "a", type=pa.int64()), 5)
    joined = join(Filter(scan("ka"), less("k")), scan("kb"), "k")
    assert_rewrites(
        push_down_filter,
        Filter(Filter(joined, risky), less("b")),
        """
        Filter less(b, 5)
          Filter less(column.multiply(a, a), 5)
            Join inner k a b
              Filter less(k, 5)
                Scan k a
              Scan k b
        """,
        """
        Filter less(column.multiply(a, a), 5)
          Join inner k a b
            Filter less(k, 5)
              Scan k a
            Filter less(b, 5)
              Scan k b
        """,
    )


def test_what_no_condition_passes(scan):
    rows = scan("ab")
    shared = sort(rows, "a")
    ordered = pa.dictionary(pa.int8(), pa.string(), ordered=True)
    floats = Project(rows, (("a", Call("made", (), pa.float64())),))
    categories = Project(rows, (("a", col("a")), ("c", Call("made", (), ordered))))
    for plan in (
        Filter(Slice(rows, 0, 5), less("a")),
        Filter(sort(rows, "a", limit=5), less("a")),
        Filter(RowIndex(rows, "i"), less("a")),
        Filter(sums(rows, "", s="a"), call("less", 6, 5)),
        Filter(Aggregate(floats, ("a",), ()), call("is_null", "a")),
        Filter(sort(categories, "c"), less("a")),
        Filter(join(rows, rows, "a"), call("less", "b", "b_right")),
        Union((Filter(shared, less("a")), shared)),
    ):
        assert push_down_filter(plan) is plan, show(plan)


def test_thousands_of_conditions_are_all_kept_in_shallow_predicates(scan):
    plan = scan("a")
    for number in range(1100):
        plan = project(Filter(plan, call("not_equal", "a", number)), "a")
    filters = [node for node in bottom_up(push_down_filter(plan)) if isinstance(node, Filter)]
    tested = [conjuncts(node.predicate) for node in filters]
    assert sorted(c.arguments[1].value.as_py() for own in tested for c in own) == [*range(1100)]
    assert max(map(len, tested)) == 64
