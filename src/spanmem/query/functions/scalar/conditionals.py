"""The functions that choose one of their arguments for each row."""

from spanmem.query.expr.nodes import Call
from spanmem.query.functions.cuda import Code, CudaForm, CudaResult, Operand, all_of, any_of, c_type
from spanmem.query.functions.polars_forms import method, polars, register_polars
from spanmem.query.functions.registry import never
from spanmem.query.functions.scalar.operands import are_alike


def _has_one_type(call: Call) -> bool:
    return are_alike(call, *call.arguments)


def _write_when(
    code: Code, call: Call, condition: Operand, yes: Operand, no: Operand
) -> CudaResult:
    taken = code.declare("bool", all_of(condition.valid, condition.code))
    valid = yes.valid if yes.valid == no.valid else f"{taken} ? {yes.valid} : {no.valid}"
    needs = "true", taken, f"!{taken}"
    return CudaResult(f"{taken} ? {yes.code} : {no.code}", valid=valid, needs=needs)


def _write_coalesce(code: Code, call: Call, *operands: Operand) -> CudaResult:
    choices = "".join(f"{each.valid} ? {each.code} : " for each in operands[:-1])
    return CudaResult(choices + operands[-1].code, valid=any_of(*(each.valid for each in operands)))


def _is_ordered_by_bits(call: Call) -> bool:
    return _has_one_type(call) and c_type(call.type) not in ("float", "double", "Text", "bool")


def _write_clip(code: Code, call: Call, value: Operand, *limits: Operand) -> CudaResult:
    # A null limit does not apply, and the lower one comes first.
    symbols = [symbol for symbol, given in zip("<>", call.options, strict=True) if given]
    choices = "".join(
        f"{all_of(limit.valid, f'{value.code} {symbol} {limit.code}')} ? {limit.code} : "
        for symbol, limit in zip(symbols, limits, strict=True)
    )
    return CudaResult(choices + value.code, valid=value.valid)


def _polars_clip(call: Call, value: object, *limits: object) -> object:
    remaining = iter(limits)
    lower, upper = (next(remaining) if given else None for given in call.options)
    return polars().Expr.clip(value, lower, upper)


# "when" takes its second argument where the first is true, and else its third.
register_polars(
    "when",
    lambda call, condition, yes, no: polars().when(condition).then(yes).otherwise(no),
    CudaForm(lambda call: are_alike(call, *call.arguments[1:]), _write_when),
    never,
)
register_polars("fill_null", method("fill_null"), CudaForm(_has_one_type, _write_coalesce), never)
register_polars(
    "coalesce",
    lambda call, *values: polars().coalesce(values),
    CudaForm(_has_one_type, _write_coalesce),
    never,
)
# The two options of "clip" say whether a lower and an upper limit follow the value.
register_polars("clip", _polars_clip, CudaForm(_is_ordered_by_bits, _write_clip))
