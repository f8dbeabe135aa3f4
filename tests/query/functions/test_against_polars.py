"""Each function gives Polars' values, bit for bit, in `evaluate` and in its generated C++."""

import functools
import random
import shutil

import polars as pl
import pyarrow as pa
import pytest

import spanmem as sm
from spanmem.device.kernels.cuda_compiler import build_generated
from spanmem.query.codegen.expressions import has_cuda_form
from spanmem.query.expr.nodes import Call
from spanmem.query.expr.traversal import walk
from spanmem.query.functions import registry
from spanmem.query.functions.evaluation import can_fail
from spanmem.query.functions.formatting import format_expr
from tests.query.functions import cases
from tests.query.functions.host_compiler import HEADERS, PRELUDE, Program, StoredColumn, compiled
from tests.query.functions.reference import (
    POLARS_ERRORS,
    batch_of,
    by_evaluate,
    by_polars,
    outcome,
    stored,
    translated,
)

each_family = pytest.mark.parametrize("family", cases.FAMILIES, ids=lambda family: family.__name__)


@functools.cache
def translations(family):
    """Pair a family's expressions with ours, unless Polars refuses them or needs Int128."""
    empty = cases.with_other_types(cases.frame(extremes=False)).clear()
    pairs = []
    for expr in family():
        try:
            if family is not cases.on_host:
                by_polars(empty, expr)
            pairs.append((expr, translated(empty, expr)))
        except POLARS_ERRORS:
            assert family is not cases.on_host
        except sm.Unsupported as error:
            assert "Int128" in str(error) or "trunc_int_div" in str(error)
    return pairs


@functools.cache
def schema():
    fields = cases.frame(extremes=False).to_arrow().schema
    return pa.schema([field.with_nullable(not field.name.endswith("3")) for field in fields])


def check_evaluate(ctx, frame, pairs):
    table = frame.to_arrow()
    batch = batch_of(ctx, table)
    for expr, ours in pairs:
        expected = outcome(by_polars, frame, expr)
        assert outcome(by_evaluate, ours, table.schema, batch) == expected, format_expr(ours)
        assert can_fail(ours) or not isinstance(expected, type), format_expr(ours)


@each_family
def test_evaluate_gives_polars_values_or_raises_its_error(ctx, family):
    pairs = translations(family)
    check_evaluate(ctx, cases.frame(extremes=True), pairs)
    check_evaluate(ctx, cases.frame(extremes=False), pairs)
    check_evaluate(ctx, cases.frame(extremes=False).clear(), pairs[::7])


@pytest.mark.parametrize("rows", [0, cases.ROWS])
def test_functions_of_the_host(ctx, rows):
    frame = cases.with_other_types(cases.frame(extremes=False)).head(rows)
    check_evaluate(ctx, frame, translations(cases.on_host))


def test_the_cases_call_every_function_that_has_a_form_in_polars():
    pairs = [pair for family in (*cases.FAMILIES, cases.on_host) for pair in translations(family)]
    called = {node.function for _, ours in pairs for node in walk(ours) if isinstance(node, Call)}
    assert {name for name, entry in registry._FUNCTIONS.items() if entry.polars} == called


@pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler for the host")
@each_family
def test_generated_code_gives_polars_values_and_fails_where_it_raises(family, tmp_path):
    pairs = [(expr, ours) for expr, ours in translations(family) if has_cuda_form(ours)]
    assert len(pairs) > 0.8 * len(translations(family))
    programs = [Program.of(ours, schema()) for _, ours in pairs]
    functions = compiled(programs, tmp_path)
    for extremes in (True, False):
        frame, rng = cases.frame(extremes), random.Random(0)
        columns = {each.name: StoredColumn(frame[each.name], each.type, rng) for each in schema()}
        for (expr, ours), program, function in zip(pairs, programs, functions, strict=True):
            values, fails = program.run(function, columns, len(frame))
            passed = frame.filter(pl.Series(~fails)) if fails.any() else frame
            assert values == stored(by_polars(passed, expr)), format_expr(ours)
            if fails.any() and not extremes:
                assert isinstance(outcome(by_polars, frame, expr), type), format_expr(ours)


def test_generated_code_compiles_for_a_gpu(tmp_path):
    """One call of each function is compiled for each kind of type that it takes."""
    pytest.importorskip("cuda.bindings.nvrtc")
    chosen = {}
    for family in cases.FAMILIES[:-1]:
        for _, ours in translations(family):
            if isinstance(ours, Call) and has_cuda_form(ours):
                kinds = (str(expr.type)[:3] for expr in (ours, ours.arguments[0]))
                chosen[ours.function, *kinds] = Program.of(ours, schema())
    texts = [program.source(f"f{n}", "__global__") for n, program in enumerate(chosen.values())]
    cubin = build_generated(PRELUDE + "".join(texts), HEADERS, "sm_90", str(tmp_path))
    assert cubin.startswith(b"\x7fELF")
