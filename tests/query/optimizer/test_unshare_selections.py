from spanmem.query.optimizer.unshare_selections import unshare_selections
from tests.logical_plans import assert_rewrites, join, project, sort


def test_each_reader_gets_its_own_selection_of_a_scan(scan):
    chosen = project(project(scan("abc"), "a", x="b"), "a", y="x")
    assert_rewrites(
        unshare_selections,
        join(chosen, chosen, "a"),
        """
        Join inner a y y_right
          Project a y=x #1
            Project a x=b
              Scan a b c
          #1
        """,
        """
        Join inner a y y_right
          Project a y=b
            Scan a b c
          Project a y=b
            Scan a b c
        """,
    )


def test_a_selection_of_computed_rows_stays_shared(scan):
    chosen = project(sort(scan("ab"), "b"), "a")
    plan = join(chosen, chosen, "a")
    assert unshare_selections(plan) is plan
