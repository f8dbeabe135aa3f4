"""Binds a user's filter to a schema, tests it against Hive folders, and applies it to rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from spanmem.io.predicates import expressions, literals
from spanmem.io.predicates.expressions import ExpressionNode, FieldRef, FunctionCall, LiteralValue
from spanmem.io.predicates.zone_map import PossibleOutcomes
from spanmem.io.schema.casting import convert
from spanmem.table import types
from spanmem.table.schemas import find_column


@dataclass(frozen=True)
class Predicate:
    """A filter that has been checked against a schema.

    ``text`` is the filter as the user gave it, and ``expression`` its form with exact comparisons.
    ``schema`` has the columns that it needs, in types that Arrow's kernels take.
    """

    text: str
    expression: pc.Expression
    schema: pa.Schema

    def __str__(self) -> str:
        return self.text

    def matches(self, record: pa.RecordBatch) -> pa.BooleanArray:
        """Evaluate the filter for each row. A row for which it is null does not match."""
        inputs = {field.name: convert(record[field.name], field.type) for field in self.schema}
        table = pa.table(inputs or {"row": pa.nulls(len(record))})
        return _evaluate(self.expression, table).combine_chunks()

    def keep(self, record: pa.RecordBatch, names: Sequence[str]) -> pa.RecordBatch:
        """Return the matching rows of some columns, with string views as large strings."""
        mask = self.matches(record)
        columns = [
            convert(column, _without_views(column.type)) for column in record.select(names).columns
        ]
        selected = pa.RecordBatch.from_arrays(columns, list(names))
        return selected if mask.true_count == len(mask) else selected.filter(mask)


def parse_filter(expression: pc.Expression) -> ExpressionNode:
    """Return the tree of a user's filter, or raise a TypeError."""
    if not isinstance(expression, pc.Expression):
        raise TypeError(
            f"filter must be a pyarrow expression like pc.field('x') > 1, not {expression!r}"
        )
    try:
        return expressions.parse(expression)
    except pa.ArrowException as error:
        raise TypeError(
            f"cannot filter by {expression}: {error}. Name each column, or use Dataset.filter"
        ) from None


def bind(root: ExpressionNode, schema: pa.Schema, where: str) -> tuple[Predicate, ExpressionNode]:
    """Check a filter against a schema that has its columns, and make its comparisons exact.

    Return the predicate, and its tree for pruning.
    """
    text = " ".join(str(expressions.build(root)).split())
    fields = [schema[find_column(schema, name, where)] for name in expressions.columns_of(root)]
    needed = pa.schema([(field.name, _comparable(field.type)) for field in fields])
    stored = {field.name: field.type for field in fields}
    try:
        rewritten: dict[ExpressionNode, ExpressionNode] = {}
        for node in expressions.walk(root):
            rewritten[node] = node
            if isinstance(node, FunctionCall):
                _refuse_misleading(node, stored)
                arguments = tuple(rewritten[argument] for argument in node.arguments)
                rewritten[node] = _exact(
                    FunctionCall(node.function, arguments, node.options), needed
                )
        result = _type_of(rewritten[root], needed)
    except pa.ArrowException as error:
        reason = str(error).partition("\n")[0]
        described = ", ".join(f"{field.name} is {field.type}" for field in fields)
        raise TypeError(
            f"cannot filter {where} by {text}: {reason}; {described}. Give each value its "
            "column's type, such as '01', Decimal(24) or date(2024, 1, 31), or give the column "
            "another type with schema="
        ) from None
    if result != pa.bool_():
        raise TypeError(f"the filter {text} gives {result}; it must give true or false")
    return Predicate(text, expressions.build(rewritten[root]), needed), rewritten[root]


def evaluate_hive_conditions(
    root: ExpressionNode, constants: Mapping[str, pa.Array], files: int
) -> list[dict[ExpressionNode, PossibleOutcomes]]:
    """Evaluate, for each file, the conditions of a filter that use only its Hive columns."""
    outcomes: list[dict[ExpressionNode, PossibleOutcomes]] = [{} for _ in range(files)]
    values = pa.table({name: own.cast(_comparable(own.type)) for name, own in constants.items()})
    hive_only = expressions.nodes_using_only(root, constants)
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node not in hive_only:
            waiting += node.arguments if isinstance(node, FunctionCall) else ()
            continue
        found = _evaluate(expressions.build(node), values)
        if found.type == pa.bool_():
            for own, value in zip(outcomes, found.to_pylist(), strict=True):
                own[node] = PossibleOutcomes(value is True, value is False)
    return outcomes


def folders_that_may_match(
    root: ExpressionNode, constants: Mapping[str, pa.Array], files: int, where: str
) -> list[bool]:
    """Say, for each file, whether it passes the filter's conjuncts that use only Hive columns."""
    schema = pa.schema([(name, values.type) for name, values in constants.items()])
    hive_only = expressions.nodes_using_only(root, constants)
    passes = [True] * files
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node in hive_only:
            _, bound = bind(node, schema, where)
            for file, outcomes in enumerate(evaluate_hive_conditions(bound, constants, files)):
                passes[file] &= bound not in outcomes or bool(outcomes[bound].may_be_true)
        elif isinstance(node, FunctionCall) and node.function in ("and", "and_kleene"):
            waiting += node.arguments
    return passes


def _exact(call: FunctionCall, schema: pa.Schema) -> ExpressionNode:
    """Fold a call of constants, or make its comparison exact. Its arguments are done already."""
    if call.arguments and all(isinstance(argument, LiteralValue) for argument in call.arguments):
        return LiteralValue(_evaluate(expressions.build(call), pa.table({"row": [0]}))[0])
    if call.function == "is_in":
        return _exact_lookup(call, schema)
    if call.function in literals.MIRRORED:
        return _exact_comparison(call, schema)
    return call


def _exact_lookup(call: FunctionCall, schema: pa.Schema) -> ExpressionNode:
    """Give the values of an ``is_in`` the type of its operand."""
    operand = call.arguments[0]
    type = _type_of(operand, schema)
    values, skip_nulls = expressions.value_set(call)
    values = literals.with_dates_parsed(values.cast(_comparable(values.type)), type)
    if pa.types.is_null(type):
        values = pa.nulls(values.null_count)
    elif literals.kind_of(type) and values.null_count == len(values):
        values = pa.nulls(len(values), type)
    elif literals.kind_of(type) and literals.kind_of(values.type):
        literals.check_comparable(type, values.type)
        values = literals.members(values, type)
    else:
        return call
    return expressions.is_in(operand, values, skip_nulls)


def _exact_comparison(call: FunctionCall, schema: pa.Schema) -> ExpressionNode:
    """Put a comparison's literal on the right, in the type of the other operand."""
    function = call.function
    operand, other = call.arguments
    if isinstance(operand, LiteralValue):
        function, operand, other = literals.MIRRORED[function], other, operand
    if not (isinstance(other, LiteralValue) and other.value.is_valid):
        return call
    type = _type_of(operand, schema)
    value = other.value.cast(_comparable(other.value.type))
    if not (literals.kind_of(type) and literals.kind_of(value.type)):
        return call
    value = literals.with_dates_parsed(pa.repeat(value, 1), type)[0]
    literals.check_comparable(type, value.type)
    return literals.compare(function, operand, type, value)


def _refuse_misleading(call: FunctionCall, stored: Mapping[str, pa.DataType]) -> None:
    """Refuse a comparison that Arrow makes without complaint, but not as the user means it."""
    for argument in call.arguments:
        if not isinstance(argument, FieldRef):
            continue
        name = argument.path[0]
        type = stored[name]
        is_ordered = pa.types.is_dictionary(type) and type.ordered
        if is_ordered and call.function.startswith(("less", "greater")):
            raise TypeError(
                f"column {name!r} is an ordered dictionary, whose order a file's filter does not "
                "know; list the values with isin, or use Dataset.filter"
            )
        if type == pa.uuid() and _has_string_literal(call):
            raise TypeError(
                f"column {name!r} holds UUIDs as 16 bytes, which cannot be compared with text; "
                "give each value as uuid.UUID(text).bytes"
            )


def _has_string_literal(call: FunctionCall) -> bool:
    if call.function == "is_in":
        return types.is_string(types.plain(expressions.value_set(call)[0].type))
    values = (argument.value for argument in call.arguments if isinstance(argument, LiteralValue))
    return any(types.is_string(value.type) for value in values)


def _type_of(node: ExpressionNode, schema: pa.Schema) -> pa.DataType:
    if isinstance(node, FieldRef) and len(node.path) == 1:
        return schema.field(node.path[0]).type
    return _evaluate(expressions.build(node), pa.Table.from_batches([], schema)).type


def _evaluate(expression: pc.Expression, table: pa.Table) -> pa.ChunkedArray:
    """Compute an expression for each row of a table, on the calling thread."""
    from pyarrow import acero

    steps = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
        acero.Declaration("project", acero.ProjectNodeOptions([expression])),
    ]
    return acero.Declaration.from_sequence(steps).to_table(use_threads=False)[0]


def _comparable(type: pa.DataType) -> pa.DataType:
    """Return a type that holds the same values, and that Arrow's comparisons take."""
    type = _without_views(types.unsized(types.plain(type)))
    if pa.types.is_struct(type):
        return pa.struct([(field.name, _comparable(field.type)) for field in type])
    if pa.types.is_decimal(type) and type.bit_width < 128:
        return pa.decimal128(type.precision, type.scale)
    wider = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}
    return pa.float32() if type == pa.float16() else wider.get(type, type)


def _field_without_views(field: pa.Field) -> pa.Field:
    return field.with_type(_without_views(field.type))


def _without_views(type: pa.DataType) -> pa.DataType:
    """Return a type with no views at any depth, since most of Arrow's kernels refuse them."""
    if isinstance(type, pa.BaseExtensionType):
        storage = _without_views(type.storage_type)
        return type if storage == type.storage_type else storage
    if pa.types.is_string_view(type):
        return pa.large_string()
    if pa.types.is_binary_view(type):
        return pa.large_binary()
    if pa.types.is_struct(type):
        return pa.struct(map(_field_without_views, type))
    if pa.types.is_map(type):
        return pa.map_(
            *map(_field_without_views, (type.key_field, type.item_field)), type.keys_sorted
        )
    if pa.types.is_list(type):
        return pa.list_(_field_without_views(type.value_field))
    if pa.types.is_large_list(type):
        return pa.large_list(_field_without_views(type.value_field))
    if pa.types.is_fixed_size_list(type):
        return pa.list_(_field_without_views(type.value_field), type.list_size)
    return type
