"""Finds whether the rest of a graph could tell floats from the integers that they stand for."""

from typing import Any

from spanmem.dask._expressions.base import HashPartitionedExpr
from spanmem.dask._expressions.dask_internals import (
    DTYPE_AGNOSTIC,
    SINKS,
    Binop,
    Expr,
    consumers_of,
    meta_of,
    name_of,
)


def ignores_dtypes(expression: Any, dependents: Any) -> bool:
    """Tell whether the graph gives the same values if some partitions have floats for integers.

    It does if each path from the expression leads to one of the `SINKS`, and all steps are known to
    go by values. A frame that nothing uses is the graph's result, so anything may be done with it.
    """
    waiting = [(expression, False)]
    seen = set()
    while waiting:
        node, is_past_sink = waiting.pop()
        consumers = consumers_of(node, dependents)
        if not consumers and not is_past_sink:
            return False
        if not all(map(_goes_by_values, consumers)):
            return False
        for consumer in consumers:
            reaches_sink = is_past_sink or isinstance(consumer, SINKS)
            if (name_of(consumer), reaches_sink) not in seen:
                seen.add((name_of(consumer), reaches_sink))
                waiting.append((consumer, reaches_sink))
    return True


def _goes_by_values(node: Any) -> bool:
    only_lists_results = not isinstance(node, Expr)
    if only_lists_results or isinstance(node, (HashPartitionedExpr, *SINKS, *DTYPE_AGNOSTIC)):
        return True
    # Arithmetic that is declared to give integers may overflow, where floats would not.
    return isinstance(node, Binop) and getattr(meta_of(node), "dtype", None) == "float64"
