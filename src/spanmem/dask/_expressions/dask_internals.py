"""The private names of Dask that spanmem uses. tests/dask/test_dask_internals.py checks them."""

from typing import Any

from dask._collections import new_collection
from dask.dataframe.dask_expr import _expr
from dask.dataframe.dask_expr._expr import Binop, Expr, Index, OpAlignPartitions, Projection
from dask.dataframe.dask_expr._groupby import (
    GroupByApplyConcatApply,
    GroupByShift,
    GroupByTransform,
)
from dask.dataframe.dask_expr._merge import Merge
from dask.dataframe.dask_expr._reductions import Reduction
from dask.dataframe.dask_expr._repartition import Repartition
from dask.dataframe.dask_expr.io.parquet import ToParquet

__all__ = [
    "Binop",
    "Expr",
    "Index",
    "OpAlignPartitions",
    "Projection",
    "Reduction",
    "new_collection",
]

GROUP_TRANSFORMS = (GroupByTransform, GroupByShift)
"""The group-by expressions that give a row for each input row, and may shuffle to do so."""

SINKS = (Reduction, GroupByApplyConcatApply, _expr.Head, _expr.Tail, ToParquet)
"""These leave no partitions to look at, and give the same values from integers as from floats."""

DTYPE_AGNOSTIC = (
    Index,
    Merge,
    Projection,
    Repartition,
    _expr.Assign,
    _expr.Filter,
    _expr.Partitions,
    _expr.RenameFrame,
    _expr.RenameSeries,
    _expr.ResetIndex,
    _expr.ToFrame,
    _expr.LT,
    _expr.LE,
    _expr.GT,
    _expr.GE,
    _expr.EQ,
    _expr.NE,
    _expr.And,
    _expr.Or,
    _expr.Isin,
    _expr.Between,
    _expr.IsNa,
    _expr.NotNull,
    _expr.Fillna,
    _expr.DropnaFrame,
)
"""These move, rename or test values, and so treat an integer as they do the equal float."""


def meta_of(frame: Any) -> Any:
    """Return an empty frame with the columns and index that a dataframe or expression declares."""
    return frame._meta  # noqa: SLF001


def name_of(expression: Any) -> str:
    """Return an expression's unique name, which is the first item of its partitions' task keys."""
    name: str = expression._name  # noqa: SLF001
    return name


def tasks_of(expression: Any) -> dict[Any, Any]:
    """Return the tasks that make an expression's partitions from those of its inputs."""
    tasks: dict[Any, Any] = expression._layer()  # noqa: SLF001
    return tasks


def consumers_of(expression: Any, dependents: Any) -> list[Any]:
    """Return the live expressions that use this one, from the optimiser's weak references."""
    consumers = (reference() for reference in dependents[name_of(expression)])
    return [consumer for consumer in consumers if consumer is not None]


def new_expression(expression_class: Any, *operands: Any) -> Any:
    """Make an expression. Dask's constructor has no annotations, so mypy refuses a direct call."""
    return expression_class(*operands)
