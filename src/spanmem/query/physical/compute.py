"""The operators that compute expressions: filter and projection."""

from collections.abc import Iterator

import pyarrow as pa

from spanmem.query.expr.nodes import ColumnRef, Expr, NamedExprs
from spanmem.query.functions.evaluation import evaluate
from spanmem.query.functions.formatting import format_expr
from spanmem.query.logical.nodes import projected_schema
from spanmem.query.physical.plan import PlanNode, RowwiseNode
from spanmem.query.physical.task_context import TaskContext
from spanmem.table.flat_column import FlatColumn
from spanmem.table.kernels.take.lists import selection_vector
from spanmem.table.record_batch import RecordBatch


def selection(
    task: TaskContext, predicate: Expr, schema: pa.Schema, batch: RecordBatch
) -> FlatColumn | None:
    """Return the numbers of the rows for which a predicate is true, or None if that is all."""
    return selection_vector(batch.runtime, evaluate([predicate], schema, batch).column(0))


class Filter(RowwiseNode):
    def __init__(self, source: PlanNode, predicate: Expr) -> None:
        super().__init__(source.schema, source, {name: name for name in source.schema.names})
        self.predicate = predicate

    def describe(self) -> str:
        return f"filter {format_expr(self.predicate)}"

    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        yield batch.filter(evaluate([self.predicate], self.schema, batch).column(0))


class Project(RowwiseNode):
    def __init__(self, source: PlanNode, columns: NamedExprs) -> None:
        kept = {expr.name: name for name, expr in columns if isinstance(expr, ColumnRef)}
        super().__init__(projected_schema(source.schema, columns), source, kept)
        self.columns = columns

    def describe(self) -> str:
        texts = ((name, format_expr(expr)) for name, expr in self.columns)
        return "select " + ", ".join(n if n == text else f"{text} as {n}" for n, text in texts)

    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        schema = self.inputs[0].schema
        if all(isinstance(expr, ColumnRef) for _, expr in self.columns):
            yield batch.select([schema.get_field_index(expr.name) for _, expr in self.columns])
        else:
            yield evaluate([expr for _, expr in self.columns], schema, batch)
