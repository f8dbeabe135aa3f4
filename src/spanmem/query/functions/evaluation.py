"""Computes expressions a function at a time, with no generated code, on either device."""

from collections.abc import Sequence

import pyarrow as pa

from spanmem.query.expr.nodes import Expr
from spanmem.table.record_batch import RecordBatch


def evaluate(exprs: Sequence[Expr], schema: pa.Schema, batch: RecordBatch) -> RecordBatch:
    """Return a batch with a column for each expression. ``schema`` names the batch's columns."""
    raise NotImplementedError


def runs_on_host(expr: Expr) -> bool:
    """Say whether `evaluate` takes a GPU's rows to the host for this expression."""
    raise NotImplementedError


def can_fail(expr: Expr) -> bool:
    """Say whether some row could make an expression raise."""
    raise NotImplementedError
