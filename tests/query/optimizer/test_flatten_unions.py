from spanmem.query.logical.nodes import Slice, Union
from spanmem.query.optimizer.flatten_unions import flatten_unions
from tests.logical_plans import assert_rewrites


def test_parts_keep_their_order_and_a_shared_union_stays(scan):
    a, b, c, d = (Slice(scan("a"), offset, 1) for offset in range(4))
    shared = Union((d,))
    assert_rewrites(
        flatten_unions,
        Union((Union((a, Union((b, shared)))), c, shared)),
        """
        Union
          Union
            Slice 0 1
              Scan a
            Union
              Slice 1 1
                Scan a
              Union #1
                Slice 3 1
                  Scan a
          Slice 2 1
            Scan a
          #1
        """,
        """
        Union
          Slice 0 1
            Scan a
          Slice 1 1
            Scan a
          Union #1
            Slice 3 1
              Scan a
          Slice 2 1
            Scan a
          #1
        """,
    )
