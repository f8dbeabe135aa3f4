"""The steps of a pipeline, which take each row of a batch further without waiting for others.

Each step can be generated as part of a kernel. It also has a function, ``interpret``, that does the
same to a whole batch with the general operators.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from spanmem.query.expr.nodes import Expr
from spanmem.table.flat_column import FlatColumn
from spanmem.table.kernels.key_index import KeyIndex
from spanmem.table.record_batch import RecordBatch

Interpreter = Callable[[RecordBatch], Iterator[RecordBatch]]
PairColumn = tuple[bool, int]
"""A column of a pair of rows: whether it is the build side's, and its position on its side."""


class NeedsInterpreting(Exception):
    """A batch must go through the general operators, which raise its error if it has one."""


@dataclass(frozen=True, eq=False)
class FilterStep:
    """Keeps the rows for which a predicate is true, and of those the columns at ``outputs``."""

    interpret: Interpreter
    schema: pa.Schema
    predicate: Expr
    outputs: Sequence[int]


@dataclass(frozen=True, eq=False)
class ProjectStep:
    """Replaces the columns, which ``schema`` names, by some of them and by expressions."""

    interpret: Interpreter
    schema: pa.Schema
    outputs: Sequence[int | Expr]


@dataclass(frozen=True, eq=False)
class KeyFilterStep:
    """Keeps the rows whose value in the column at ``key`` is in an index."""

    interpret: Interpreter
    index: KeyIndex
    key: int


@dataclass(frozen=True)
class PairPredicate:
    """A condition on a pair of rows. ``schema`` names its ``columns``."""

    predicate: Expr
    schema: pa.Schema
    columns: Sequence[PairColumn]


@dataclass(frozen=True, eq=False)
class ProbeStep:
    """Joins each row with the rows of ``build`` that it matches."""

    interpret: Interpreter
    build: RecordBatch
    index: KeyIndex
    keys: Sequence[int]
    nulls_equal: bool
    residual: PairPredicate | None
    outputs: Sequence[PairColumn]
    gives_pairs: bool
    gives_matched: bool
    """Whether a row that matches is given once, with no partner, as in a semi join."""
    gives_unmatched: bool
    on_marks: Callable[[FlatColumn], None] | None
    """Takes the flags of the build rows that a batch matched. Such a step ends its pipeline."""

    @property
    def may_repeat(self) -> bool:
        """Whether a row may come out more than once."""
        return self.gives_pairs and self.index.next_rows is not None


Step = FilterStep | ProjectStep | KeyFilterStep | ProbeStep
