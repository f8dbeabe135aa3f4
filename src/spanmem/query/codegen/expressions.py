"""Writes the C++ of an expression, which needs row_functions.cuh."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from spanmem.query.codegen.builder import ALWAYS, CodeBuilder, Value
from spanmem.query.expr.nodes import Call, ColumnRef, Expr, Literal
from spanmem.query.functions import cuda
from spanmem.query.functions.cuda import c_type as c_type
from spanmem.query.functions.registry import lookup

_NEVER = "false"


class Scope(Hashable, Protocol):
    """The columns that an expression can name. It hashes by identity."""

    def value(self, name: str) -> Value:
        """Return a column's value in the current row, writing the code for it if need be."""


@dataclass(frozen=True)
class _FallibleValue(Value):
    """A value that is wrong where ``fails`` holds, which is harmless in a branch not taken."""

    fails: str = _NEVER


def has_cuda_form(expr: Expr) -> bool:
    """Say whether `emit` can write an expression. Its columns must have a `c_type` for that."""
    if c_type(expr.type) is None:
        return False
    if not isinstance(expr, Call):
        return True
    # A literal of any other type, such as a list, is for the function's form to read.
    if not all(isinstance(each, Literal) or has_cuda_form(each) for each in expr.arguments):
        return False
    form = lookup(expr.function).cuda
    return form is not None and form.accepts(expr)


def emit(code: CodeBuilder, expr: Expr, scope: Scope) -> Value:
    """Write the statements that compute an expression, unless they are in scope already."""
    value = _emit(code, expr, scope)
    if isinstance(value, _FallibleValue):
        code.fail_if(value.fails)
        return Value(value.code, value.valid)
    return value


def _emit(code: CodeBuilder, expr: Expr, scope: Scope) -> Value:
    if isinstance(expr, ColumnRef):
        return scope.value(expr.name)
    if isinstance(expr, Literal):
        return _emit_literal(code, expr.value)
    return code.once((scope, expr), lambda: _emit_call(code, expr, scope))


def _emit_literal(code: CodeBuilder, scalar: pa.Scalar) -> Value:
    """Write a literal as parameters. Equal ones do not share them, or the text would vary."""
    type = c_type(scalar.type)
    if type is None:
        return Value("0", ALWAYS if scalar.is_valid else _NEVER)
    value = cuda.stored_value(scalar)
    if value is None:
        return Value(code.declare(type, "{}"), _NEVER)
    if scalar.type == pa.uint64():
        return Value(code.declare(type, code.word(scalar.as_py())))
    return Value(code.declare(type, cuda.constant(code, value)))


def _emit_call(code: CodeBuilder, call: Call, scope: Scope) -> Value:
    form, type = lookup(call.function).cuda, c_type(call.type)
    assert form is not None and type is not None
    operands = [_emit(code, argument, scope) for argument in call.arguments]
    result = form.write(code, call, *operands)
    valid = result.valid or cuda.all_of(*(operand.valid for operand in operands))
    if result.null_if:
        valid = cuda.all_of(valid, f"!({result.null_if})")
    if not valid.isidentifier():
        valid = code.declare("bool", valid)
    value = code.declare(type, result.code)

    failures = [cuda.all_of(valid, result.fails_if)] if result.fails_if else []
    for operand, needed in zip(operands, result.needs or [ALWAYS] * len(operands), strict=True):
        if isinstance(operand, _FallibleValue):
            failures.append(cuda.all_of(needed, operand.fails))
    if not failures:
        return Value(value, valid)
    return _FallibleValue(value, valid, code.declare("bool", cuda.any_of(*failures)))
