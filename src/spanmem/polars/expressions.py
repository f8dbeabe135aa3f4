"""Translates the expressions of Polars' plan that compute each row from that row alone."""

from collections.abc import Callable, Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from spanmem.errors import Unsupported
from spanmem.polars import dtypes
from spanmem.polars.function_names import FUNCTIONS, OPERATORS
from spanmem.polars.literals import PlanText, translate_literal
from spanmem.query.expr.nodes import MAX_DEPTH, Call, Expr, Literal, Options, column
from spanmem.query.expr.traversal import AND, columns_of
from spanmem.query.functions.registry import call, lookup
from spanmem.query.functions.scalar.casts import cast
from spanmem.query.functions.scalar.operands import kind_of

Hook = Callable[[int, Any], Expr | None]
"""Takes a node and its view, and gives its translation, or None to leave that to `translate`."""

_TRUE = Literal(pa.scalar(True))
_CAST_MODES = {0: "strict", 1: "lenient", 2: "wrapping"}
_CONNECTIVES = {
    "Operator.And": AND,
    "Operator.LogicalAnd": AND,
    "Operator.Or": "or",
    "Operator.LogicalOr": "or",
}
_LISTED_CONNECTIVES = {"BooleanFunction.AllHorizontal": AND, "BooleanFunction.AnyHorizontal": "or"}
_CHECKED_FUNCTIONS = ("decimal_divide", "integer_divide")
"""The functions with a CUDA form whose type is checked too, as that of all the others is."""


def translate(
    traverser: Any, node: int, columns: pa.Schema, hook: Hook, plan_text: PlanText | None = None
) -> Expr:
    """Translate an expression over ``columns``. The traverser is on the plan node that has those.

    ``hook`` is asked first about every node but columns and literals. Raises `Unsupported` for
    whatever neither it nor this file understands.
    """
    expr = _Translator(traverser, columns, hook, plan_text).translate(node, depth=1)
    _check_depth(_depth_of(expr))
    return expr


def _depth_of(expr: Expr) -> int:
    return 1 + max(map(_depth_of, expr.arguments), default=0) if isinstance(expr, Call) else 1


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Unsupported(f"an expression that is nested more than {MAX_DEPTH} deep")


def _balanced(function: str, operands: Sequence[Expr]) -> Expr:
    """Join booleans with AND or OR, as a balanced tree."""
    if function == AND:
        operands = [operand for operand in operands if operand != _TRUE] or [_TRUE]
    if len(operands) == 1:
        return operands[0]
    middle = len(operands) // 2
    halves = _balanced(function, operands[:middle]), _balanced(function, operands[middle:])
    return Call(function, halves, pa.bool_())


def _cast(expr: Expr, type: pa.DataType, mode: str) -> Expr:
    if isinstance(expr, Literal) and not expr.value.is_valid:
        return Literal(pa.nulls(1, type)[0])
    return expr if kind_of(expr.type) == kind_of(type) else cast(expr, type, mode)


def _may_have_codes(type: pa.DataType) -> bool:
    return bool(pa.types.is_dictionary(type) or pa.types.is_nested(type))


def as_enum(expr: Expr, dtype: pl.Enum, mode: str) -> Expr:
    """Cast to an Enum. Only an argument that is so cast has its categories' order in a function."""
    type = dtypes.to_arrow(dtype)
    return Call("cast", (expr,), type, (type, mode, tuple(dtype.categories)))


class _Translator:
    def __init__(
        self, traverser: Any, columns: pa.Schema, hook: Hook, plan_text: PlanText | None
    ) -> None:
        self._traverser = traverser
        self._columns = columns
        self._hook = hook
        self._plan_text = plan_text

    def translate(self, node: int, depth: int) -> Expr:
        _check_depth(depth)
        viewed = self._view(node)
        kind = type(viewed).__name__
        if kind == "Column":
            return column(self._columns, viewed.name)
        if kind == "Literal":
            return translate_literal(viewed, self._plan_text)
        if (hooked := self._hook(node, viewed)) is not None:
            return hooked
        if kind == "Cast":
            return self._cast(viewed, depth)
        if kind == "BinaryExpr":
            return self._operator(node, viewed, depth)
        if kind == "Ternary":
            arguments = self._arguments([viewed.predicate, viewed.truthy, viewed.falsy], depth)
            return Call("when", arguments, self._type_of(node))
        if kind == "Function":
            return self._function(node, viewed, depth)
        name = getattr(viewed, "name", "") if kind == "Agg" else kind
        raise Unsupported(f"the expression {name} in this place")

    def _view(self, node: int) -> Any:
        try:
            return self._traverser.view_expression(node)
        except (NotImplementedError, ValueError, pl.exceptions.PanicException) as error:
            raise Unsupported(f"an expression that Polars' plan does not show ({error})") from None

    def _type_of(self, node: int) -> pa.DataType:
        return dtypes.to_arrow(self._traverser.get_dtype(node))

    def _arguments(self, nodes: Sequence[int], depth: int) -> tuple[Expr, ...]:
        return tuple(self._argument(node, depth) for node in nodes)

    def _argument(self, node: int, depth: int) -> Expr:
        """Translate a function's argument. An Enum is cast, since Arrow's type lacks its order."""
        expr = self.translate(node, depth + 1)
        if not _may_have_codes(expr.type):
            return expr
        dtype = self._traverser.get_dtype(node)
        if isinstance(dtype, pl.Enum):
            return as_enum(expr, dtype, "strict")
        if not any(isinstance(part, pl.Enum) for part in dtypes.parts_of(dtype)):
            return expr
        if isinstance(expr, Literal) and isinstance(getattr(dtype, "inner", None), pl.Enum):
            return Literal(expr.value.cast(pa.large_list(pa.large_string())))
        raise Unsupported(f"a function of the type {dtype}, which has an Enum inside")

    def _cast(self, viewed: Any, depth: int) -> Expr:
        dtype, mode = viewed.dtype, _CAST_MODES.get(viewed.options)
        if mode is None:
            raise Unsupported(f"a cast with the option {viewed.options!r}")
        expr = self._argument(viewed.expr, depth)
        if isinstance(dtype, pl.Enum):
            return as_enum(expr, dtype, mode)
        type = dtypes.to_arrow(dtype)
        has_codes = any(
            isinstance(part, pl.Categorical | pl.Enum) for part in dtypes.parts_of(dtype)
        )
        if has_codes and dtypes.to_polars(type) != dtype:
            raise Unsupported(f"a cast to {dtype}")
        source = self._traverser.get_dtype(viewed.expr)
        takes_codes = isinstance(source, pl.Categorical) and dtype.is_numeric()
        if takes_codes or (has_codes and source.is_numeric()):
            raise Unsupported("a cast between a Categorical and its codes")
        return _cast(expr, type, mode)

    def _operator(self, node: int, viewed: Any, depth: int) -> Expr:
        operator = str(viewed.op)
        if operator in _CONNECTIVES:
            is_logical = operator.startswith("Operator.Logical")
            if is_logical or self._traverser.get_dtype(viewed.right) == pl.Boolean:
                return self._connective(_CONNECTIVES[operator], self._chained(viewed), depth)
        arguments = self._arguments([viewed.left, viewed.right], depth)
        if operator == "Operator.NotEqValidity":
            return call("not", call("equal_missing", *arguments))
        if operator not in OPERATORS:
            raise Unsupported(f"the operator {operator}")
        return Call(OPERATORS[operator], arguments, self._type_of(node))

    def _chained(self, first: Any) -> list[int]:
        """List the operands of a chain of one operator, which may be far longer than the stack."""
        operands = []
        waiting = [first.right, first.left]
        while waiting:
            node = waiting.pop()
            viewed = self._view(node)
            if type(viewed).__name__ == "BinaryExpr" and viewed.op == first.op:
                waiting += [viewed.right, viewed.left]
            else:
                operands.append(node)
        return operands

    def _connective(self, function: str, nodes: Sequence[int], depth: int) -> Expr:
        operands = self._arguments(nodes, depth)
        return _balanced(function, [_cast(each, pa.bool_(), "strict") for each in operands])

    def _function(self, node: int, viewed: Any, depth: int) -> Expr:
        key, *options = viewed.function_data
        name = str(key)
        if name == "dynamic_pred":  # This only lets a scan skip rows that a later slice would drop.
            return _TRUE
        if name == "set_sorted":
            return self.translate(viewed.input[0], depth + 1)
        if name in _LISTED_CONNECTIVES:
            return self._connective(_LISTED_CONNECTIVES[name], viewed.input, depth)
        type = self._type_of(node)
        if name == "repeat":
            return self._repeated(viewed, depth)
        if name == "BooleanFunction.IsBetween":
            return _between(str(options[0]), *self._arguments(viewed.input, depth))
        if name == "fused":
            return _unfused(str(options[0]), self._arguments(viewed.input, depth), type)
        function, own_options = _function_and_options(name, tuple(options), type)
        arguments = self._arguments(viewed.input, depth)
        _check_rows_are_independent(function, arguments)
        result = Call(function, arguments, type, own_options)
        if lookup(function).cuda is None or function in _CHECKED_FUNCTIONS:
            _check_type(name, result)
        return result

    def _repeated(self, viewed: Any, depth: int) -> Expr:
        """Translate a constant that is repeated for each row, as Polars makes of ``x == None``."""
        value, count = viewed.input
        counted = self._view(count)
        if getattr(counted, "name", None) == "count" and counted.options:
            rows_of = self.translate(counted.arguments[0], depth + 1)
            constant = self.translate(value, depth + 1)
            if isinstance(constant, Literal) and columns_of([rows_of]):
                # The result must still read a column, or it would count as a single value.
                return call("when", call("is_null", rows_of), constant, constant)
        raise Unsupported("the function repeat")


def _between(closed: str, value: Expr, lower: Expr, upper: Expr) -> Expr:
    """Test a range with two comparisons, by which a scan can skip row groups."""
    if closed not in ("both", "left", "right", "none"):
        raise Unsupported(f"is_between with closed={closed!r}")
    above = call("greater_equal" if closed in ("both", "left") else "greater", value, lower)
    below = call("less_equal" if closed in ("both", "right") else "less", value, upper)
    return call(AND, above, below)


def _unfused(kind: str, arguments: Sequence[Expr], type: pa.DataType) -> Expr:
    """Split a product and a sum that Polars computes in one pass, though it rounds each."""
    a, b, c = (_cast(argument, type, "strict") for argument in arguments)
    if kind == "fsm":
        return Call("subtract", (a, Call("multiply", (b, c), type)), type)
    if kind not in ("fma", "fms"):
        raise Unsupported(f"the fused operation {kind}")
    return Call("add" if kind == "fma" else "subtract", (Call("multiply", (a, b), type), c), type)


def _function_and_options(name: str, options: Options, type: pa.DataType) -> tuple[str, Options]:
    """Return our function for one of Polars', and its options. ``type`` is the result's."""
    match name, *options:
        case ["BooleanFunction.Not"]:
            return "not" if pa.types.is_boolean(type) else "bit_not", ()
        case "BooleanFunction.IsIn", nulls_equal:
            return "is_in", (True,) if nulls_equal else ()
        case "decimal_mul", scale if scale == type.scale:
            return "decimal_multiply", ()
        case "decimal_div", scale if scale == type.scale:
            return "decimal_divide", ()
        case "StringFunction.Contains", literal, strict:
            if literal:
                return "str.contains", ()
            return "str.matches", () if strict else (False,)
        case "StringFunction.Replace", count, literal:
            if count == -1:
                return "str.replace_all", (literal,)
            return "str.replace", (count, literal)
        case "StringFunction.ToInteger", strict:
            return "str.to_integer", (type, strict)
        case "StringFunction.Strptime", format, strict, exact, _:  # The last is only a cache.
            if format is None:
                raise Unsupported("parsing a date or a time with no format, which Polars guesses")
            return "str.strptime", (type, format, strict, exact)
    if name not in FUNCTIONS:
        raise Unsupported(f"the function {name}")
    return FUNCTIONS[name], options


def _check_rows_are_independent(function: str, arguments: Sequence[Expr]) -> None:
    """Refuse the calls of a function of one row in which Polars reads a column as a whole."""
    takes_whole_lists = function in ("replace", "str.contains_any")
    if takes_whole_lists and not all(isinstance(each, Literal) for each in arguments[1:]):
        raise Unsupported(f"{function} with values that are no literals")
    if function == "to_physical" and _may_have_codes(arguments[0].type):
        raise Unsupported("to_physical of a Categorical, an Enum or a nested type")


def _check_type(name: str, translated: Call) -> None:
    """Refuse a call that our function's form does not take, or for which it gives another type."""
    try:
        rule = lookup(translated.function).result_type
        type = rule(translated.arguments, translated.options)
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise Unsupported(f"the function {name} with these arguments ({error})") from None
    if type != translated.type:
        raise Unsupported(f"the function {name} with a result of type {translated.type}")
