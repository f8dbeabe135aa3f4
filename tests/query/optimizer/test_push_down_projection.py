import pyarrow as pa

from spanmem.query.logical.nodes import Distinct, Filter, RowIndex, Slice, Union
from spanmem.query.optimizer.push_down_projection import push_down_projection
from tests.logical_plans import assert_rewrites, call, join, project, sort, sums


def test_unused_columns_and_aggregates_are_neither_read_nor_computed(scan):
    kept = Filter(scan("abcde"), call("less", "e", 5))
    made = project(kept, "a", "b", x=call("add", "c", 1, type=pa.int64()), y="d")
    assert_rewrites(
        push_down_projection,
        project(sums(made, "a", p="x", q="y"), "q"),
        """
        Project q
          Aggregate a p=sum(x) q=sum(y)
            Project a b x=add(c, 1) y=d
              Filter less(e, 5)
                Scan a b c d e
        """,
        """
        Project q
          Aggregate a q=sum(y)
            Project a y=d
              Filter less(e, 5)
                Scan a d e
        """,
    )


def test_a_join_gives_only_what_is_needed_and_each_reader_has_its_own_scan(scan):
    rows = scan("abcd")
    joined = join(Filter(rows, call("less", "d", 5)), rows, "a")
    assert_rewrites(
        push_down_projection,
        project(sort(joined, "b"), "c_right"),
        """
        Project c_right
          Sort b
            Join inner a b c d b_right c_right d_right
              Filter less(d, 5)
                Scan a b c d
              Scan a b c d
        """,
        """
        Project c_right
          Sort b
            Join inner b c_right
              Project a b
                Filter less(d, 5)
                  Scan a b d
              Scan a c
        """,
    )


def test_a_shared_node_keeps_what_any_reader_needs(scan):
    shared = Distinct(scan("abcd"), ("a",))
    assert_rewrites(
        push_down_projection,
        Union((project(shared, x="b"), project(shared, x="c"))),
        """
        Union
          Project x=b
            Distinct a #1
              Scan a b c d
          Project x=c
            #1
        """,
        """
        Union
          Project x=b
            Project b c #1
              Distinct a
                Scan a b c
          Project x=c
            #1
        """,
    )


def test_a_plan_of_no_columns_still_has_its_rows(scan):
    parts = Slice(RowIndex(scan("ab"), "i"), 0, 5), sums(scan("abc"), "", i="c", a="c", b="c")
    assert_rewrites(
        push_down_projection,
        project(Union(parts)),
        """
        Project
          Union
            Slice 0 5
              RowIndex i
                Scan a b
            Aggregate i=sum(c) a=sum(c) b=sum(c)
              Scan a b c
        """,
        """
        Project
          Union
            Slice 0 5
              Project
                Scan a
            Project
              Aggregate i=count()
                Project
                  Scan a
        """,
    )


def test_a_plan_with_nothing_to_drop_is_not_rebuilt(scan):
    plan = sort(join(Filter(scan("ab"), call("less", "b", 5)), scan("ac"), "a"), "c")
    assert push_down_projection(plan) is plan
