"""Translates expressions with aggregates in them, by composing Polars' aggregates from ours."""

from collections.abc import Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from spanmem.errors import Unsupported
from spanmem.polars import dtypes
from spanmem.polars._private_api import kind_of
from spanmem.polars._sources.frames import frame_plan
from spanmem.polars._translation import properties
from spanmem.polars._translation.builder import PlanBuilder, project
from spanmem.polars._translation.single_value import single_value
from spanmem.query.expr.nodes import AggregateCall, Call, ColumnRef, Expr, Literal, Options
from spanmem.query.expr.traversal import columns_of, conjunction, substitute
from spanmem.query.functions.aggregates import result_type
from spanmem.query.functions.registry import call
from spanmem.query.functions.scalar.casts import cast
from spanmem.query.logical import nodes
from spanmem.query.logical.plan import LogicalPlan

COUNT_ROWS = AggregateCall("count", None, pa.int64())
_REDUCING_FUNCTIONS = {
    "null_count": "null_count",
    "BooleanFunction.HasNulls": "has_nulls",
    "BooleanFunction.IsEmpty": "is_empty",
    "BooleanFunction.Any": "any",
    "BooleanFunction.All": "all",
}
_COUNTS = ("count", "n_unique")
_PICKING = ("first", "last", "item")
_MICROSECONDS_A_DAY = 86_400 * 10**6


class AggregateScope:
    """Collects the aggregates in some expressions over the groups of a plan.

    `translate` puts a column in the place of each. `for_each_group` or `for_each_row` then gives a
    plan that has those columns.
    """

    def __init__(self, builder: PlanBuilder, plan: LogicalPlan, keys: tuple[str, ...] = ()) -> None:
        self._builder = builder
        self._plan = plan
        self._keys = keys
        self._calls: dict[AggregateCall, ColumnRef] = {}
        self._known_by_row: dict[str, Expr] = {}
        """The results that each row has already, since they pick the value of a constant."""
        self._inner: AggregateScope | None = None
        """The scope of the aggregates' arguments, which may have aggregates too."""

    def translate(self, node: int) -> Expr:
        return self._builder.expression(node, self._plan, self._translate_aggregate)

    def is_scalar(self, expr: Expr) -> bool:
        """Say whether an expression has one value for each group, and not one for each row."""
        results = {result.name for result in self._calls.values()}
        return results.issuperset(columns_of([expr]))

    def add(self, aggregate: AggregateCall) -> ColumnRef:
        """Return the column that will have an aggregate's result."""
        if aggregate not in self._calls:
            name = self._builder.new_name(aggregate.function)
            self._calls[aggregate] = ColumnRef(name, aggregate.type)
        return self._calls[aggregate]

    def for_each_group(self, columns: dict[str, Expr]) -> LogicalPlan:
        """Return a plan with a row for each group, and columns computed from keys and results."""
        rows = None if self._keys else properties.row_count(self._plan)
        if rows == 1 and len(self._known_by_row) == len(self._calls):
            known = self._known_by_row
            return project(self._plan, {name: substitute(e, known) for name, e in columns.items()})
        if not self._keys and not self._calls:
            return project(frame_plan(pl.DataFrame(height=1)), columns)
        if rows is not None and list(self._calls) == [COUNT_ROWS]:
            counted = pl.DataFrame({self._calls[COUNT_ROWS].name: [rows]})
            return project(frame_plan(counted), columns)
        return project(self._aggregated(self._calls), columns)

    def for_each_row(self, exprs: Sequence[Expr]) -> tuple[LogicalPlan, list[Expr]]:
        """Return the plan's rows with their groups' results, and the expressions over those."""
        if not self._calls:
            return self._plan, list(exprs)
        exprs = [substitute(expr, self._known_by_row) for expr in exprs]
        used = set(columns_of(exprs))
        calls = {aggregate: ref for aggregate, ref in self._calls.items() if ref.name in used}
        if not calls:
            return self._plan, exprs
        return self._builder.broadcast(self._plan, self._aggregated(calls), self._keys), exprs

    def _aggregated(self, calls: dict[AggregateCall, ColumnRef]) -> LogicalPlan:
        plan = self._plan
        arguments = [each.argument for each in calls if each.argument is not None]
        rewritten = arguments
        if self._inner:
            plan, rewritten = self._inner.for_each_row(arguments)
        new: dict[Expr | None, Expr] = dict(zip(arguments, rewritten, strict=True))
        aggregates = tuple(
            (ref.name, AggregateCall(each.function, new.get(each.argument), ref.type, each.options))
            for each, ref in calls.items()
        )
        return nodes.Aggregate(plan, self._keys, aggregates)

    def _translate_aggregate(self, node: int, viewed: Any) -> Expr | None:
        """Translate a node that makes one value of a group's, or return None for any other."""
        kind = kind_of(viewed)
        if kind == "Len":
            return cast(self.add(COUNT_ROWS), self._type_of(node))
        if kind == "Cast" and viewed.dtype == pl.Int64:
            return self._wide_count(viewed.expr)
        if kind == "Agg":
            name, option, arguments = viewed.name, viewed.options, viewed.arguments
        elif kind == "Function" and str(viewed.function_data[0]) in _REDUCING_FUNCTIONS:
            function, *options = viewed.function_data
            name, arguments = _REDUCING_FUNCTIONS[str(function)], viewed.input
            option = options[0] if options else None
        else:
            return None
        if len(arguments) != 1:
            raise Unsupported(f"the aggregate {name}")
        type = self._type_of(node)
        value, conditions = self._argument(arguments[0])
        assert self._inner
        if self._inner.is_scalar(value):
            if conditions or columns_of([value]):
                raise Unsupported(f"the aggregate {name} of a single value")
            return _of_literal(name, option, value, type)
        if name in _PICKING and not conditions and self._is_constant(value):
            return self._pick_constant(name, option, value)
        kept = conjunction(conditions) if conditions else None
        return cast(_Composer(self, value, kept).compose(name, option, type), type)

    def _wide_count(self, node: int) -> Expr | None:
        """Translate SQL's count, which Polars takes through 32 bits that it may not fit."""
        viewed = self._view(node)
        if not (kind_of(viewed) == "Len" or (kind_of(viewed) == "Agg" and viewed.name in _COUNTS)):
            return None
        match self.translate(node):
            case Call("cast", (count,)) if count.type == pa.int64():
                return count
            case narrow:
                return cast(narrow, pa.int64())

    def _view(self, node: int) -> Any:
        """View an expression, or return None if it cannot be, as translating it will then say."""
        try:
            return self._builder.polars_plan.view_expression(node)
        except (NotImplementedError, ValueError, pl.exceptions.PanicException):
            return None

    def _argument(self, node: int) -> tuple[Expr, list[Expr]]:
        """Translate an aggregate's argument, and the conditions that its rows must meet."""
        self._inner = self._inner or AggregateScope(self._builder, self._plan, self._keys)
        viewed = self._view(node)
        function = str(viewed.function_data[0]) if kind_of(viewed) == "Function" else None
        if kind_of(viewed) == "Filter":
            value, conditions = self._argument(viewed.input)
            if conditions:
                raise Unsupported("a filter of values that are filtered already")
            return value, [self._inner.translate(viewed.by)]
        if function == "drop_nulls":
            value, conditions = self._argument(viewed.input[0])
            return value, [*conditions, _is_valid(value)]
        if function == "drop_nans":
            value, conditions = self._argument(viewed.input[0])
            if pa.types.is_floating(value.type):
                conditions.append(call("fill_null", call("is_not_nan", value), _literal(True)))
            return value, conditions
        return self._inner.translate(node), []

    def _is_constant(self, value: Expr) -> bool:
        """Say whether all the rows of a group are sure to have the same value."""
        names = [name for name in columns_of([value]) if name not in self._keys]
        are_stored = set(names) <= set(self._plan.schema.names)
        return are_stored and properties.is_constant(self._plan, names)

    def _pick_constant(self, name: str, option: Any, value: Expr) -> Expr:
        if name == "item" and properties.row_count(self._plan) != 1:
            return _Composer(self, value, None).compose(name, option, value.type)
        least = self.add(_aggregate("min", value))
        self._known_by_row[least.name] = cast(value, least.type)
        return cast(least, value.type)

    def _type_of(self, node: int) -> pa.DataType:
        return dtypes.to_arrow(self._builder.polars_plan.get_dtype(node))


class _Composer:
    """Composes an aggregate of ``value`` over the rows for which ``kept`` is true, or over all."""

    def __init__(self, scope: AggregateScope, value: Expr, kept: Expr | None) -> None:
        self._scope = scope
        self._value = value
        self._kept = kept

    def compose(self, name: str, option: Any, type: pa.DataType) -> Expr:
        """Return what needs at most a cast to be the result. ``option`` is as Polars shows it."""
        value = self._value
        match name, option:
            case "count", bool(with_nulls):
                return self._rows() if with_nulls else self._of("count", value)
            case "null_count", None:
                return self._nulls()
            case "has_nulls", None:
                return _is_positive(self._nulls())
            case "is_empty", bool(ignores_nulls):
                counted = self._of("count", value) if ignores_nulls else self._rows()
                return call("not", _is_positive(counted))
            case "any" | "all", bool(ignores_nulls):
                return self._any_or_all(name, ignores_nulls)
            case "n_unique", None:
                return self._unique_count()
            case _ if pa.types.is_null(type):
                raise Unsupported(f"the aggregate {name} of a column of type Null")
            case "sum", bool(is_null_if_empty):
                is_whole = pa.types.is_integer(type) or pa.types.is_duration(type)
                total = self._of("wrapping_sum" if is_whole else "sum", value, type)
                return total if is_null_if_empty else call("fill_null", total, _zero(type))
            case "min" | "max", bool(propagates_nans):
                return self._extreme(name, propagates_nans)
            case "mean", None:
                return self._mean(type)
            case "var" | "std", int(ddof):
                return self._of(name, value, options=(ddof,))
            case "item", bool(allows_none):
                return single_value(self._of("min", value), self._rows(), allows_none)
        raise Unsupported(f"the aggregate {name}")

    def _of(
        self, function: str, value: Expr, type: pa.DataType | None = None, options: Options = ()
    ) -> Expr:
        """Add one of our aggregates. They all skip nulls, so other rows are made null."""
        if self._kept not in (None, _is_valid(value)):
            assert self._kept is not None
            value = _only_where(self._kept, value)
        return self._scope.add(_aggregate(function, value, type, options))

    def _count_where(self, condition: Expr) -> Expr:
        return self._scope.add(_aggregate("count", _only_where(condition, _literal(True))))

    def _rows(self) -> Expr:
        return self._scope.add(COUNT_ROWS) if self._kept is None else self._count_where(self._kept)

    def _nulls(self) -> Expr:
        return call("subtract", self._rows(), self._of("count", self._value))

    def _unique_count(self) -> Expr:
        """Count the distinct values, of which null is one."""
        values = self._of("count_distinct", self._value)
        if self._kept == _is_valid(self._value):
            return values
        return call("add", values, cast(_is_positive(self._nulls()), pa.int64()))

    def _any_or_all(self, name: str, ignores_nulls: bool) -> Expr:
        if self._value.type != pa.bool_():
            raise Unsupported(f"the aggregate {name} of the type {self._value.type}")
        neutral = _literal(name == "all")
        found = call("fill_null", self._of("min" if name == "all" else "max", self._value), neutral)
        if ignores_nulls:
            return found
        is_decided = call("not_equal", found, neutral)
        return _only_where(call("or", is_decided, call("not", _is_positive(self._nulls()))), found)

    def _extreme(self, name: str, propagates_nans: bool) -> Expr:
        """Our order has NaN above all numbers, so "min" skips it and "max" propagates it."""
        value = self._value
        if not pa.types.is_floating(value.type) or propagates_nans == (name == "max"):
            return self._of(name, value)
        opposite = "min" if name == "max" else "max"
        return call("negate", self._of(opposite, call("negate", value)))

    def _mean(self, type: pa.DataType) -> Expr:
        value = self._value
        if not pa.types.is_temporal(value.type):
            return self._of("mean", value)
        mean = self._of("mean", cast(value, pa.int64()))
        if pa.types.is_date(value.type):
            mean = call("multiply", mean, _literal(float(_MICROSECONDS_A_DAY)))
        return cast(cast(mean, pa.int64()), type)


def _aggregate(
    function: str, value: Expr, type: pa.DataType | None = None, options: Options = ()
) -> AggregateCall:
    natural_type = result_type(function, value.type)
    if natural_type is None:
        raise Unsupported(f"the aggregate {function} of the type {value.type}")
    return AggregateCall(function, value, natural_type if type is None else type, options)


def _of_literal(name: str, option: Any, value: Expr, type: pa.DataType) -> Expr:
    """Aggregate a literal, which is one value however many rows there are."""
    if name in (*_PICKING, "min", "max"):
        return value
    if name == "sum" and not pa.types.is_null(type):
        return cast(value, type) if option else call("fill_null", cast(value, type), _zero(type))
    if name == "count":
        return cast(_literal(True) if option else _is_valid(value), type)
    raise Unsupported(f"the aggregate {name} of a single value")


def _literal(value: object) -> Literal:
    return Literal(pa.scalar(value))


def _zero(type: pa.DataType) -> Literal:
    return Literal(pa.scalar(0, type))


def _is_valid(value: Expr) -> Expr:
    return Call("is_not_null", (value,), pa.bool_())


def _is_positive(count: Expr) -> Expr:
    return call("greater", count, _zero(count.type))


def _only_where(condition: Expr, value: Expr) -> Expr:
    """Return the value where a condition is true, and elsewhere null."""
    if pa.types.is_dictionary(value.type) and value.type.ordered:
        raise Unsupported("a filter inside an aggregate of an Enum")
    return Call("when", (condition, value, Literal(pa.nulls(1, value.type)[0])), value.type)
