"""The C++ of `Column`'s operators, compiled for the host, against the operators themselves."""

import random
import shutil

import pyarrow as pa
import pytest

import spanmem as sm
from spanmem.query.codegen.expressions import has_cuda_form
from spanmem.query.functions.evaluation import can_fail
from spanmem.query.tracing.traced import call_traced
from tests import traced_cases

pl = pytest.importorskip("polars")
from tests.query.functions import host_compiler, reference  # noqa: E402


def computed(case, rows):
    values = case.function(sm.Table.from_arrow(rows)).to_arrow()
    if pa.types.is_temporal(values.type):
        return traced_cases.listed(values)
    return reference.stored(pl.Series(values))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize("device", ["cpu"])
def test_generated_code_gives_the_operators_results_or_fails(ctx, tmp_path):
    traced = []
    for family in traced_cases.FAMILIES:
        for case in traced_cases.cases(ctx, family, count=150, seed=1):
            _, expr = call_traced(case.function, sm.Table.from_arrow(case.rows[:0]))
            if expr is not None and has_cuda_form(expr):
                traced.append((case, expr))
    programs = [host_compiler.Program.of(expr, case.rows.schema) for case, expr in traced]
    functions, rng, failed_rows = host_compiler.compiled(programs, tmp_path), random.Random(0), 0
    for (case, expr), program, function in zip(traced, programs, functions, strict=True):
        columns = {
            name: host_compiler.StoredColumn(pl.Series(case.rows[name]), case.rows[name].type, rng)
            for name in program.scope.names
        }
        found, fails = program.run(function, columns, len(case.rows))
        assert found == computed(case, case.rows.filter(~fails)), case.name
        failed_rows += fails.sum()
        if not can_fail(expr):
            computed(case, case.rows)
    assert len(traced) > 400 and 0 < failed_rows < 3 * len(traced)
