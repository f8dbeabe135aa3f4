import pyarrow as pa

from spanmem.query.logical.nodes import Union
from spanmem.query.optimizer.merge_projections import merge_projections
from tests.logical_plans import assert_rewrites, call, project, sort


def plus_one(name):
    return call("add", name, 1, type=pa.int64())


def test_selections_merge_with_their_neighbours(scan):
    made = project(project(scan("ab"), x="a", y="b"), "y", z=plus_one("x"))
    assert_rewrites(
        merge_projections,
        project(sort(project(made, "z", w="y"), "z"), "z", "w"),
        """
        Project z w
          Sort z
            Project z w=y
              Project y z=add(x, 1)
                Project x=a y=b
                  Scan a b
        """,
        """
        Sort z
          Project z=add(a, 1) w=b
            Scan a b
        """,
    )


def test_nothing_is_computed_twice(scan):
    made = project(scan("a"), a=plus_one("a"))
    for plan in (
        project(made, a=plus_one("a")),
        project(made, x="a", y="a"),
        Union((project(made, x="a"), project(made, x="a"))),
    ):
        assert merge_projections(plan) is plan
