from spanmem.query.logical.nodes import Filter, Slice, Union
from spanmem.query.optimizer.push_down_limit import push_down_limit
from tests.logical_plans import assert_rewrites, call, project, sort


def test_a_head_becomes_the_limit_of_a_sort(scan):
    assert_rewrites(
        push_down_limit,
        Slice(project(Slice(sort(scan("ab"), "a", limit=50), 0, 20), x="b"), 0, 10),
        """
        Slice 0 10
          Project x=b
            Slice 0 20
              Sort a limit=50
                Scan a b
        """,
        """
        Project x=b
          Sort a limit=10
            Scan a b
        """,
    )


def test_a_slice_with_an_offset_stays(scan):
    assert_rewrites(
        push_down_limit,
        Slice(Slice(sort(scan("a"), "a"), 5, None), 0, 10),
        """
        Slice 0 10
          Slice 5 None
            Sort a
              Scan a
        """,
        """
        Slice 0 10
          Slice 5 None
            Sort a limit=15
              Scan a
        """,
    )


def test_a_sort_whose_later_rows_are_needed_gets_no_limit(scan):
    rows = sort(scan("a"), "a")
    for plan in (
        Slice(rows, -5, 2),
        Slice(rows, 5, None),
        Slice(Filter(rows, call("less", "a", 5)), 0, 2),
        Union((Slice(rows, 0, 2), rows)),
    ):
        assert push_down_limit(plan) is plan
