"""Computes expressions a function at a time, with no generated code, on either device.

A call with a ``numpy`` or a ``columns`` form is computed where the rows lie. Any other goes to
Polars, on the host, together with the calls beneath it. What depends on one column of coded text
alone is computed once for each entry of the dictionary.
"""

import weakref
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.query.expr.nodes import Call, ColumnRef, Expr, Literal
from spanmem.query.expr.traversal import columns_of, walk
from spanmem.query.functions import numpy_forms
from spanmem.query.functions.polars_forms import polars, to_polars
from spanmem.query.functions.registry import lookup
from spanmem.runtime.work import run_operator
from spanmem.table.column import Column
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.functions.columns import from_arrow_array, repeated
from spanmem.table.interop.to_arrow import arrow_batches
from spanmem.table.kernels.compute.operands import Operand, ScalarOperand
from spanmem.table.layout import physical_layout_of
from spanmem.table.ops.concat import concatenate
from spanmem.table.record_batch import RecordBatch, take_column

_MAX_RESULTS_PER_DICTIONARY = 32
_SMALL_DICTIONARY_ENTRIES = 1024

_dictionary_results = weakref.WeakKeyDictionary[RecordBatch, dict[Call, RecordBatch | None]]()


def evaluate(exprs: Sequence[Expr], schema: pa.Schema, batch: RecordBatch) -> RecordBatch:
    """Return a batch with a column for each expression. ``schema`` names the batch's columns.

    A plain column passes with no copy. Threads may call this at the same time.
    """
    names = [expr.name for expr in exprs if isinstance(expr, ColumnRef)]
    if len(names) == len(exprs):
        return batch.select([schema.get_field_index(name) for name in names])
    evaluator = _Evaluator(schema, batch)
    return RecordBatch.from_columns(batch.runtime, batch.rows, map(evaluator.column, exprs))


def evaluate_entries(call: Call, dictionary: RecordBatch) -> RecordBatch | None:
    """Compute a call of one coded column for each entry of its dictionary, and then for a null.

    The result is kept with the dictionary. It is None if the call raises, since no row need have
    the entry at fault.
    """
    results = _dictionary_results.setdefault(dictionary, {})
    try:
        return results[call]
    except KeyError:
        pass
    runtime = dictionary.runtime
    source = next(node for node in walk(call) if isinstance(node, ColumnRef))
    entries = dictionary.column(0).with_type(source.type)
    then_a_null = np.append(np.arange(entries.rows), -1).astype(np.int32)
    values = take_column(runtime, entries, FlatColumn.from_array(runtime, then_a_null, INT32), -1)
    schema = pa.schema([(source.name, source.type)])
    try:
        result = evaluate([call], schema, RecordBatch.from_column(runtime, values))
    except MemoryError:
        raise
    except Exception:
        result = None
    if len(results) >= _MAX_RESULTS_PER_DICTIONARY:
        results.clear()
    results[call] = result
    return result


def runs_on_host(expr: Expr) -> bool:
    """Say whether `evaluate` takes a GPU's rows to the host for this expression."""
    return any(isinstance(node, Call) and not _uses_columns(node) for node in walk(expr))


def can_fail(expr: Expr) -> bool:
    """Say whether some row could make an expression raise."""
    calls = (node for node in walk(expr) if isinstance(node, Call))
    return any(lookup(call.function).can_fail(call) for call in calls)


def _uses_columns(call: Call) -> bool:
    function = lookup(call.function)
    if function.columns is None or function.polars is None:
        return function.polars is None
    return function.prefers_columns(call)


@lru_cache(4096)
def _columns_read(call: Call) -> tuple[str, ...]:
    return tuple(columns_of([call]))


@lru_cache(4096)
def _has_numpy_form(call: Call) -> bool:
    form = lookup(call.function).numpy
    has_column = not all(isinstance(argument, Literal) for argument in call.arguments)
    return form is not None and has_column and form.accepts(call)


@lru_cache(1024)
def _scalar_operand(literal: Literal) -> ScalarOperand:
    return ScalarOperand.of(literal.value)


@lru_cache(1024)
def _polars_expr(call: Call, inputs: tuple[tuple[Expr, str], ...]) -> Any:
    return to_polars(call, dict(inputs))


def _selected(frame: Any, expr: Any, type: pa.DataType) -> pa.Array:
    # The engine is named, since the user may have made spanmem the default one.
    values = frame.select(expr).collect(engine="in-memory").to_series().to_arrow()
    return values if values.type == type else values.cast(type)


class _Evaluator:
    """An _Evaluator computes expressions over one batch, and each distinct one only once."""

    def __init__(self, schema: pa.Schema, batch: RecordBatch) -> None:
        self._schema = schema
        self._batch = batch
        self._columns: dict[Expr, RecordBatch] = {}
        self._narrow_columns: dict[Call, FlatColumn | None] = {}

    def column(self, expr: Expr) -> RecordBatch:
        """Return an expression's values, as a batch of one column."""
        column = self._columns.get(expr)
        if column is None:
            column = self._columns[expr] = self._compute(expr)
        return column

    def _compute(self, expr: Expr) -> RecordBatch:
        batch = self._batch
        if isinstance(expr, ColumnRef):
            return batch.select([self._schema.get_field_index(expr.name)])
        if isinstance(expr, Literal):
            return repeated(batch.runtime, [pa.repeat(expr.value, 1)], batch.rows)
        if results := self._entry_results(expr):
            codes = batch.codes(self._schema.get_field_index(_columns_read(expr)[0]))
            return results.take(codes, missing=results.rows - 1 if codes.mask else None)
        if narrow := self._narrow(expr):
            wide = run_operator(
                batch.runtime, lambda work: numpy_forms.widened(work, narrow, expr.type)
            )
            return RecordBatch.from_column(batch.runtime, wide)
        if _uses_columns(expr):
            return self._by_columns(expr)
        return self._by_polars(expr)

    def _entry_results(self, call: Call) -> RecordBatch | None:
        """Return `evaluate_entries` of a call, if it reads one coded column and that pays."""
        batch = self._batch
        if not batch.layout.code_widths or len(_columns_read(call)) != 1:
            return None
        index = self._schema.get_field_index(_columns_read(call)[0])
        if not batch.is_coded(index) or pa.types.is_fixed_size_binary(batch.layout.types[index]):
            return None
        dictionary = batch.dictionary(index)
        if dictionary.rows > max(2 * batch.rows, _SMALL_DICTIONARY_ENTRIES):
            return None
        return evaluate_entries(call, dictionary)

    def _by_columns(self, call: Call) -> RecordBatch:
        function = lookup(call.function)
        assert function.columns is not None
        arguments = [
            argument.value if isinstance(argument, Literal) else self._operand(argument)
            for argument in call.arguments
        ]
        if not any(isinstance(argument, Column) for argument in arguments):
            arguments[0] = self._operand(call.arguments[0])
        result = function.columns(call, *arguments)
        return result.as_one_batch().with_layout(physical_layout_of([call.type]))

    def _operand(self, expr: Expr) -> Column:
        name = expr.name if isinstance(expr, ColumnRef) else "value"
        return Column(self._batch.runtime, pa.field(name, expr.type), [self.column(expr)])

    def _narrow(self, expr: Expr) -> FlatColumn | None:
        """Compute a call by its NumPy form. Gives None if it has none, or if that gives up."""
        runtime = self._batch.runtime
        if runtime.gpu or not (isinstance(expr, Call) and _has_numpy_form(expr)):
            return None
        if expr not in self._narrow_columns:
            form = lookup(expr.function).numpy
            assert form is not None
            operands = list(map(self._numpy_operand, expr.arguments))
            self._narrow_columns[expr] = run_operator(
                runtime, lambda work: numpy_forms.apply(work, form, expr, operands)
            )
        return self._narrow_columns[expr]

    def _numpy_operand(self, expr: Expr) -> Operand:
        if isinstance(expr, Literal):
            return _scalar_operand(expr)
        if isinstance(expr, ColumnRef):
            return self._batch.column(self._schema.get_field_index(expr.name))
        return self._narrow(expr) or self.column(expr).column(0)

    def _by_polars(self, call: Call) -> RecordBatch:
        runtime, rows = self._batch.runtime, self._batch.rows
        names = self._input_names(call)
        expr = _polars_expr(call, tuple(names.items()))
        if not names:
            return repeated(runtime, [_selected(polars().LazyFrame(), expr, call.type)], rows)
        inputs = RecordBatch.from_columns(runtime, rows, map(self.column, names))
        schema = pa.schema([(name, source.type) for source, name in names.items()])
        # A GPU's batch may be far larger than what the host has room for.
        slices = inputs.slices(max_bytes=runtime.batch_bytes) if rows else [inputs]
        results: list[RecordBatch] = []
        for part in arrow_batches(slices, schema):
            values = _selected(polars().DataFrame(part).lazy(), expr, call.type)
            results += from_arrow_array(runtime, values)
        return concatenate(results)

    def _input_names(self, call: Call) -> dict[Expr, str]:
        """Name the inputs of Polars' expression. Its errors then name the user's columns."""
        names: dict[Expr, str] = {}
        for number, expr in enumerate(dict.fromkeys(self._inputs_of(call))):
            name = expr.name if isinstance(expr, ColumnRef) else ""
            is_pattern = name == "*" or name.startswith("^")
            is_usable = name and not is_pattern and not name.startswith("#")
            names[expr] = name if is_usable else f"#{number}"
        return names

    def _inputs_of(self, call: Call) -> Iterator[Expr]:
        """Yield the parts of a call that are computed before Polars runs.

        Nothing that Polars could compute and that may raise is among them, since a branch of
        "when" must not raise for the other branch's rows.
        """
        for argument in call.arguments:
            if isinstance(argument, ColumnRef):
                yield argument
            elif isinstance(argument, Call):
                if lookup(argument.function).polars is None or self._is_ready(argument):
                    yield argument
                else:
                    yield from self._inputs_of(argument)

    def _is_ready(self, call: Call) -> bool:
        """Compute a call if there is a fast way that cannot raise, and say whether there was."""
        if pa.types.is_dictionary(call.type):  # An Enum would come back as a Categorical.
            return False
        if call in self._columns or self._entry_results(call):
            return True
        calls = [node for node in walk(call) if isinstance(node, Call)]
        return all(map(_has_numpy_form, calls)) and all(map(self._narrow, reversed(calls)))
