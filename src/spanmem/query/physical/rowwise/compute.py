"""The operators that compute expressions: filter and projection."""

import copy
import math
from collections.abc import Iterable, Iterator

import pyarrow as pa

from spanmem.query.codegen.expressions import has_cuda_form
from spanmem.query.codegen.pipeline import FilterStep, ProjectStep, Step
from spanmem.query.expr.nodes import Call, ColumnRef, Expr, Literal, NamedExprs, column
from spanmem.query.expr.traversal import columns_of, conjunction, conjuncts, walk
from spanmem.query.functions.evaluation import can_fail, evaluate, runs_on_host
from spanmem.query.functions.formatting import format_expr
from spanmem.query.logical.nodes import projected_schema
from spanmem.query.physical.pending import PendingBatch, materialize
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.rowwise.node import Projection, RowwiseNode, select
from spanmem.query.physical.task_context import TaskContext
from spanmem.table import types
from spanmem.table.flat_column import FlatColumn, width_of
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.kernels.take.lists import selection_vector
from spanmem.table.ops.concat import concatenate
from spanmem.table.record_batch import RecordBatch, max_batch_bytes

_FILTER_SELECTIVITY = 0.3
"""The share of rows that a condition is guessed to keep."""


def compute_column(
    task: TaskContext, expr: Expr, schema: pa.Schema, batch: RecordBatch
) -> FlatColumn:
    """Compute an expression of a flat type for each row, by a generated kernel if possible."""

    def interpret(rows: RecordBatch) -> Iterator[RecordBatch]:
        yield evaluate([expr], schema, rows)

    if task.generates_code and batch.rows and isinstance(expr, Call) and has_cuda_form(expr):
        results = materialize(PendingBatch(batch, (ProjectStep(interpret, schema, [expr]),)))
    else:
        results = interpret(batch)
    return concatenate(list(results)).column(0)


def selection(
    task: TaskContext, predicate: Expr, schema: pa.Schema, batch: RecordBatch
) -> FlatColumn | None:
    """Return the numbers of the rows for which a predicate is true, or None if that is all."""
    return selection_vector(batch.runtime, compute_column(task, predicate, schema, batch))


def _on_host(exprs: Iterable[Expr], on_gpu: bool) -> str:
    """Return the remark for an operator whose expressions take a GPU's rows to the host."""
    is_on_host = on_gpu and any(not has_cuda_form(expr) and runs_on_host(expr) for expr in exprs)
    return ", on the host" if is_on_host else ""


class Filter(RowwiseNode):
    """Keeps the rows for which a predicate is true."""

    def __init__(self, source: PlanNode, predicate: Expr, on_gpu: bool) -> None:
        super().__init__(source.schema, source, {name: name for name in source.schema.names})
        self._predicate, self._on_gpu = predicate, on_gpu
        self.output_indices = tuple(range(len(source.schema)))
        """The input columns to gather, which are fewer once a selection is fused in."""
        kept = _FILTER_SELECTIVITY ** len(conjuncts(predicate))
        self.estimated_rows = int(kept * source.estimated_rows)
        self.estimated_share *= kept

    def describe(self) -> str:
        return f"filter {format_expr(self._predicate)}" + _on_host([self._predicate], self._on_gpu)

    def signature(self) -> str:
        return "filter"  # A user's function may hold a constant of its rank's own.

    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        flags = evaluate([self._predicate], self.inputs[0].schema, batch).column(0)
        yield batch.select(self.output_indices).filter(flags)

    def steps(self, task: TaskContext) -> list[Step] | None:
        if not has_cuda_form(self._predicate):
            return None
        return [FilterStep(self.apply, self.inputs[0].schema, self._predicate, self.output_indices)]

    def fused_with(self, following: RowwiseNode) -> RowwiseNode | None:
        """Gather only the columns that a following selection keeps."""
        if not isinstance(following, Projection):
            return None
        fused = copy.copy(self)
        fused.output_indices = tuple(self.output_indices[index] for index in following.indices)
        return fused


class Project(RowwiseNode):
    """Chooses columns, and computes others."""

    def __init__(self, source: PlanNode, columns: NamedExprs, on_gpu: bool) -> None:
        kept = {expr.name: name for name, expr in columns if isinstance(expr, ColumnRef)}
        kept |= {name: name for name, expr in columns if is_column(expr, name)}
        super().__init__(projected_schema(source.schema, columns), source, kept)
        self._columns, self._on_gpu = columns, on_gpu

    def describe(self) -> str:
        texts = ((name, format_expr(expr)) for name, expr in self._columns)
        listed = ", ".join(name if name == text else f"{text} as {name}" for name, text in texts)
        return f"select {listed}" + _on_host((expr for _, expr in self._columns), self._on_gpu)

    def signature(self) -> str:
        return f"select {', '.join(self.schema.names)}"

    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        """Compute the columns, or raise `TakeTooLarge` if they would far outgrow a batch."""
        exprs = [expr for _, expr in self._columns]
        computed = [place for place, expr in enumerate(exprs) if not isinstance(expr, ColumnRef)]
        max_bytes = 2 * max_batch_bytes(batch.runtime) if batch.rows > 1 else math.inf
        if batch.rows * sum(_row_bytes(exprs[place]) for place in computed) > max_bytes:
            raise TakeTooLarge
        result = evaluate(exprs, self.inputs[0].schema, batch)
        if result.select(computed).nbytes > max_bytes:
            raise TakeTooLarge
        yield result

    def steps(self, task: TaskContext) -> list[Step] | None:
        schema, outputs = self.inputs[0].schema, list[int | Expr]()
        for _, expr in self._columns:
            if isinstance(expr, ColumnRef):
                outputs.append(schema.get_field_index(expr.name))
            elif has_cuda_form(expr):
                outputs.append(expr)
            else:
                return None
        return [ProjectStep(self.apply, schema, outputs)]


def project(source: PlanNode, columns: NamedExprs, on_gpu: bool) -> PlanNode:
    """Return the operators of a projection. On a GPU, what has no CUDA form is computed first."""
    chosen = {name: expr.name for name, expr in columns if isinstance(expr, ColumnRef)}
    if len(chosen) == len(columns):
        return select(source, chosen)
    computed = [expr for _, expr in columns if not isinstance(expr, ColumnRef)]
    apart = list(dict.fromkeys(expr for expr in computed if not has_cuda_form(expr)))
    if not (on_gpu and apart and any(map(has_cuda_form, computed))):
        return Project(source, columns, on_gpu)
    taken = set(source.schema.names)
    made: dict[Expr, ColumnRef] = {
        expr: ColumnRef(name_for(expr, taken), expr.type) for expr in apart
    }
    later = tuple((name, made.get(expr, expr)) for name, expr in columns)
    read = columns_of(expr for _, expr in columns if expr not in made)
    first: list[tuple[str, Expr]] = [(name, column(source.schema, name)) for name in read]
    first += [(reference.name, expr) for expr, reference in made.items()]
    return Project(Project(source, tuple(first), on_gpu), later, on_gpu)


def filter_by(source: PlanNode, predicate: Expr, on_gpu: bool) -> PlanNode:
    """Return the operators of a filter. On a GPU, the conditions with a CUDA form come first.

    So the others see fewer rows. One that can fail keeps its place.
    """
    if not on_gpu or has_cuda_form(predicate):
        return Filter(source, predicate, on_gpu)
    early, late = list[Expr](), list[Expr]()
    for condition in conjuncts(predicate):
        is_early = has_cuda_form(condition) and not (late and can_fail(condition))
        (early if is_early else late).append(condition)
    if early:
        source = Filter(source, conjunction(early), on_gpu)
    return Filter(source, conjunction(late), on_gpu)


def name_for(expr: Expr, taken: set[str]) -> str:
    """Name a column after its expression, and add the name to those that are ``taken``."""
    name = format_expr(expr)
    while name in taken:
        name += "'"
    taken.add(name)
    return name


def _row_bytes(expr: Expr) -> int:
    """Return the bytes that a result may well take for a row: a value, or the longest constant."""
    if not types.is_flat(expr.type):
        return 0
    if not types.is_text(types.plain(expr.type)):
        return width_of(types.plain(expr.type))
    literals = (node.value for node in walk(expr) if isinstance(node, Literal))
    texts = (each for each in literals if each.is_valid and types.is_text(each.type))
    return max((each.as_buffer().size for each in texts), default=0)


def is_column(expr: Expr, name: str) -> bool:
    """Say whether an expression is just the column of this name."""
    return isinstance(expr, ColumnRef) and expr.name == name
