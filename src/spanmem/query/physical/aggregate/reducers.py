"""Reduces batches to one row for each key, for a group-by or a distinct."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import numpy as np
import pyarrow as pa

from spanmem.query.functions.aggregates import AGGREGATES, calculate, cast, finish
from spanmem.query.physical.aggregate.groups import EXTREMES, BatchGroups, group_rows
from spanmem.query.physical.aggregate.spec import AggregateSpec
from spanmem.query.physical.plan import column_indices
from spanmem.runtime.runtime import Runtime
from spanmem.table import types
from spanmem.table.flat_column import FLOAT64, FlatColumn
from spanmem.table.functions.columns import is_null
from spanmem.table.kernels import compute
from spanmem.table.kernels.aggregate import ReductionKind, reduce
from spanmem.table.kernels.compute.operands import ScalarOp
from spanmem.table.layout import storage_of
from spanmem.table.ops.stack import can_stack, stack, stackable_runs, unstack
from spanmem.table.record_batch import RecordBatch

_FLOATING_POINT_STATES = ("float sum", "squares")


class Reducer(Protocol):
    """A reducer makes partial batches, which have one row for each key.

    ``keys`` are the positions of the key columns in a partial batch.
    """

    keys: tuple[int, ...]
    added_row_bytes: int

    def start(self, batch: RecordBatch) -> RecordBatch: ...

    def combine(self, partials: RecordBatch) -> RecordBatch: ...

    def finish(self, partial: RecordBatch) -> RecordBatch: ...


class Deduplicator:
    """A deduplicator keeps one row for each key: the first with ``first``, and otherwise any."""

    added_row_bytes = 0

    def __init__(self, keys: tuple[int, ...], first: bool) -> None:
        self.keys, self._first = keys, first

    def start(self, batch: RecordBatch) -> RecordBatch:
        table = group_rows(batch, self.keys)
        if table.count == batch.rows:
            return batch
        if not self._first:
            return batch.take(table.first_rows)
        groups = batch.rows, table.group_ids, table.count
        return batch.take(reduce(batch.runtime, *groups, ReductionKind.FIRST_ROW))

    combine = start

    def finish(self, partial: RecordBatch) -> RecordBatch:
        return partial


@dataclass(frozen=True)
class _AggregateFamily:
    """Input columns of one type that have the same aggregates, and so can share each launch.

    A partial batch has a run of columns for each of the ``states``, from the index ``first`` on.
    ``aggregates`` has, for each function, each column's index in the list of wanted aggregates.
    """

    columns: list[int | None]
    states: list[str]
    aggregates: list[list[int]]
    first: int
    is_ordered_dictionary: bool

    def places(self, state: str, some: slice) -> range:
        """Return where a partial batch has this state of ``some`` of the columns."""
        start = self.first + self.states.index(state) * len(self.columns)
        return range(start, start + len(self.columns))[some]

    def keeps_codes(self, state: str) -> bool:
        """Say whether this state is the least or the greatest category, which stays coded."""
        return self.is_ordered_dictionary and state in EXTREMES


def _families(
    schema: pa.Schema, wanted: Sequence[AggregateSpec], first: int
) -> list[_AggregateFamily]:
    """Sort the aggregates into families, whose states lie in turn from the index ``first`` on."""
    by_column = defaultdict[int | None, list[int]](list)
    for number, aggregate in enumerate(wanted):
        name = aggregate.column
        by_column[None if name is None else schema.get_field_index(name)].append(number)

    columns_by_family = defaultdict[object, list[int | None]](list)
    for column, numbers in by_column.items():
        calls = [wanted[number] for number in numbers]
        functions = tuple((each.function, each.options, str(each.field.type)) for each in calls)
        is_stacked = column is not None and can_stack(schema[column].type)
        family_key = (storage_of(schema[column].type), functions) if is_stacked else column
        columns_by_family[family_key].append(column)

    families = []
    for columns in columns_by_family.values():
        entries = [AGGREGATES[wanted[number].function] for number in by_column[columns[0]]]
        states = list(dict.fromkeys(state for entry in entries for state in entry.states))
        aggregates = list(map(list, zip(*(by_column[column] for column in columns), strict=True)))
        is_ordered = columns[0] is not None and types.has_category_order(schema[columns[0]].type)
        families.append(_AggregateFamily(columns, states, aggregates, first, is_ordered))
        first += len(states) * len(columns)
    return families


class Aggregator:
    """An aggregator computes the aggregates of a group-by.

    Its partial batch has the keys, and then a column for each state that some aggregate needs.
    Variance keeps the squared distances from the mean, so that no large sums cancel.
    """

    def __init__(
        self, schema: pa.Schema, keys: Sequence[str], wanted: Sequence[AggregateSpec]
    ) -> None:
        self._given_keys, self.keys = column_indices(schema, keys), tuple(range(len(keys)))
        self._wanted = wanted
        self._families = _families(schema, wanted, len(keys))
        self.added_row_bytes = 16 * sum(len(f.states) * len(f.columns) for f in self._families)
        finished = [n for family in self._families for own in family.aggregates for n in own]
        self._result_indices = [*self.keys, *(len(keys) + np.argsort(finished)).tolist()]

    def states(self) -> list[tuple[str, int | None]]:
        """List the states of a partial batch in order, each with the input column that it is of."""
        families = self._families
        return [(s, column) for each in families for s in each.states for column in each.columns]

    def start(self, batch: RecordBatch) -> RecordBatch:
        return self._reduce(batch, BatchGroups.by(batch, self._given_keys), _first_states)

    def combine(self, partials: RecordBatch) -> RecordBatch:
        return self._reduce(partials, BatchGroups.by(partials, self.keys), _combined_states)

    def finish(self, partial: RecordBatch) -> RecordBatch:
        made = [partial.select(self.keys), *self._finished_columns(partial)]
        return RecordBatch.from_columns(partial.runtime, partial.rows, made).select(
            self._result_indices
        )

    def _reduce(
        self, batch: RecordBatch, groups: BatchGroups, find_states: "_FindStates"
    ) -> RecordBatch:
        made = list[RecordBatch | FlatColumn]()
        for family in self._families:
            by_state = {state: list[RecordBatch | FlatColumn]() for state in family.states}
            for some in stackable_runs(batch, len(family.columns)):
                width = some.stop - some.start
                states = find_states(batch, groups.repeated(width), family, some)
                for state, found in states.items():
                    by_state[state].append(_unstacked(batch.runtime, found, width))
            made += chain.from_iterable(by_state.values())
        return groups.beside_keys(made)

    def _finished_columns(self, partial: RecordBatch) -> Iterator[RecordBatch | FlatColumn]:
        for family in self._families:
            for numbers in family.aggregates:
                for some in stackable_runs(partial, len(numbers)):
                    yield self._finish_some(partial, family, numbers, some)

    def _finish_some(
        self, partial: RecordBatch, family: _AggregateFamily, numbers: list[int], some: slice
    ) -> RecordBatch | FlatColumn:
        aggregate, width = self._wanted[numbers[some.start]], some.stop - some.start
        if family.keeps_codes(aggregate.function):
            return partial.select(family.places(aggregate.function, some))
        function, type = aggregate.function, aggregate.field.type
        states = [stack(partial, family.places(s, some)) for s in AGGREGATES[function].states]
        try:
            found = finish(partial.runtime, function, states, type, aggregate.options)
        except OverflowError:
            if width > 1:  # Finish the columns singly, so that the error names the right one.
                for column in range(some.start, some.stop):
                    self._finish_some(partial, family, numbers, slice(column, column + 1))
            raise OverflowError(
                f"the {function} of column {aggregate.column!r} does not fit {type}; "
                "cast the column to a decimal or to float64 first"
            ) from None
        return _unstacked(partial.runtime, found, width)


def _unstacked(
    runtime: Runtime, found: RecordBatch | FlatColumn, columns: int
) -> RecordBatch | FlatColumn:
    if columns == 1:
        return found
    return unstack(runtime, found.column(0) if isinstance(found, RecordBatch) else found, columns)


_States = dict[str, RecordBatch | FlatColumn]
_FindStates = Callable[[RecordBatch, BatchGroups, _AggregateFamily, slice], _States]


def _first_states(
    batch: RecordBatch, groups: BatchGroups, family: _AggregateFamily, some: slice
) -> _States:
    """Reduce ``some`` of a family's input columns."""
    columns = [column for column in family.columns[some] if column is not None]
    if not columns:
        return {"count": groups.count(None)}
    coded = [state for state in family.states if family.keeps_codes(state)]
    plain = [state for state in family.states if state not in coded]
    found = dict[str, FlatColumn]()
    values = _values(batch, columns) if plain else None
    for state in plain:
        assert values is not None
        if state == "count":
            found[state] = groups.count(values)
            continue
        addends = values
        if state in _FLOATING_POINT_STATES:
            addends = cast(batch.runtime, values, FLOAT64)
        if state == "squares":
            addends = groups.squares(addends, found["float sum"], found["count"])
        found[state] = groups.fold(state, addends, again=False)
    return found | {state: groups.extreme_category(state, batch.select(columns)) for state in coded}


def _combined_states(
    partials: RecordBatch, groups: BatchGroups, family: _AggregateFamily, some: slice
) -> _States:
    """Reduce the states of ``some`` of a family's columns again."""
    runtime = partials.runtime
    coded = {s: family.places(s, some) for s in family.states if family.keeps_codes(s)}
    old = {s: stack(partials, family.places(s, some)) for s in family.states if s not in coded}
    found = dict[str, FlatColumn]()
    for state, values in old.items():
        if state == "squares":
            means = calculate(runtime, ScalarOp.DIVIDE, old["float sum"], old["count"])
            apart = groups.squares(means, found["float sum"], found["count"])
            weighted = calculate(runtime, ScalarOp.MULTIPLY, apart, old["count"])
            values = calculate(runtime, ScalarOp.ADD, values, weighted)
        found[state] = groups.fold(state, values, again=True)
    return found | {s: groups.extreme_category(s, partials.select(at)) for s, at in coded.items()}


def _values(batch: RecordBatch, columns: list[int]) -> FlatColumn:
    """Stack flat columns. Of a nested column, tell only which rows are null."""
    if types.is_flat(batch.layout.types[columns[0]]):
        return stack(batch, columns)
    nulls = RecordBatch.from_columns(batch.runtime, batch.rows, [is_null(batch.select(columns))])
    valid = compute.negation(batch.runtime, nulls.column(0))
    return valid.with_mask(valid.data)
