"""Tests and slices of text. Offsets and lengths count characters."""

import pyarrow as pa

from spanmem.query.expr.nodes import Call, Literal
from spanmem.query.functions.cuda import Code, CudaForm, CudaResult, Operand, all_of, template
from spanmem.query.functions.polars_forms import method, register_polars
from spanmem.query.functions.registry import never
from spanmem.query.functions.scalar import patterns
from spanmem.query.functions.scalar.operands import all_are, literal_text
from spanmem.table import types

_are_strings = all_are(types.is_string)


def _register_on_strings(name: str, text: str) -> None:
    register_polars(name, method(name), CudaForm(_are_strings, template(text)), never)


_register_on_strings("str.starts_with", "fn::match_start<false>({}, 0, {}) >= 0")
_register_on_strings("str.ends_with", "fn::match_end<false>({}, 0, {}) >= 0")
_register_on_strings("str.len_bytes", "{}.length")
_register_on_strings("str.len_chars", "fn::count_characters({})")

register_polars(
    "str.contains",
    lambda call, text, part: text.str.contains(part, literal=True),
    CudaForm(_are_strings, template("fn::match_anywhere<false>({}, 0, {}) >= 0")),
    never,
)


def _pattern_of(call: Call) -> patterns.Pattern | None:
    regex = literal_text(call.arguments[1])
    return None if regex is None else patterns.regex_pattern(regex)


def _write_match(code: Code, call: Call, text: Operand, _: Operand) -> CudaResult:
    pattern = _pattern_of(call)
    assert pattern is not None
    return CudaResult(patterns.write_match(code, text.code, pattern))


# This searches for a regular expression. With the option False, one that is invalid gives null.
register_polars(
    "str.matches",
    lambda call, text, regex: text.str.contains(regex, strict=all(call.options)),
    CudaForm(lambda call: _are_strings(call) and _pattern_of(call) is not None, _write_match),
    can_fail=lambda call: _pattern_of(call) is None,
)


def _takes_counts(call: Call) -> bool:
    text, *counts = call.arguments
    fit_a_word = (
        pa.types.is_null(count.type)
        or (pa.types.is_integer(count.type) and count.type != pa.uint64())
        for count in counts
    )
    return types.is_string(text.type) and all(fit_a_word)


def _write_slice(
    code: Code, call: Call, text: Operand, offset: Operand, length: Operand
) -> CudaResult:
    # A null length means all that is left, and a negative one is an error.
    count = code.declare("i64", f"{length.valid} ? i64({length.code}) : fn::MAX_WORD")
    if _slice_can_fail(call):
        code.fail_if(f"{count} < 0")
    return CudaResult(
        f"fn::slice({text.code}, {offset.code}, {count})",
        valid=all_of(text.valid, offset.valid),
    )


def _slice_can_fail(call: Call) -> bool:
    length = call.arguments[2]
    if not (isinstance(length, Literal) and _takes_counts(call)):
        return True
    return bool((length.value.as_py() or 0) < 0)


register_polars(
    "str.slice", method("str.slice"), CudaForm(_takes_counts, _write_slice), _slice_can_fail
)
for _name in ("head", "tail"):
    register_polars(
        f"str.{_name}",
        method(f"str.{_name}"),
        CudaForm(_takes_counts, template(f"fn::{_name}({{}}, {{}})")),
        can_fail=lambda call: not _takes_counts(call),
    )
