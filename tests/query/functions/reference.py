"""Translates single expressions, and computes them with Polars and with `evaluate`."""

import polars as pl
import pyarrow as pa

from spanmem.polars.expressions import translate
from spanmem.query.functions.evaluation import evaluate
from spanmem.table.interop.importing import import_table
from spanmem.table.interop.to_arrow import arrow_batches
from spanmem.table.ops.concat import concatenate
from spanmem.table.record_batch import RecordBatch

POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
_ONE_NODE = pl.QueryOptFlags(comm_subexpr_elim=False)


def translated(frame, expr, schema=None):
    """Return our expression for one of Polars' over a frame's columns."""
    query = frame.lazy().with_columns(result=expr)
    traverser = query._ldf.with_optimizations(_ONE_NODE._pyoptflags).visit()
    plan = traverser.view_current_node()
    traverser.set_node(plan.input)
    columns = schema or frame.head(0).to_arrow().schema
    text = lambda: query.explain(optimizations=_ONE_NODE)  # noqa: E731
    return translate(traverser, plan.exprs[0].node, columns, lambda node, viewed: None, text)


def by_polars(frame, expr):
    return frame.lazy().with_columns(result=expr).collect(engine="in-memory")["result"]


def batch_of(ctx, table):
    batches = list(import_table(ctx.runtime, table).batches)
    return concatenate(batches) if batches else RecordBatch.empty(ctx.runtime, table.schema.types)


def by_evaluate(expr, schema, batch):
    result = evaluate([expr], schema, batch)
    assert result.rows == batch.rows
    parts = arrow_batches([result], pa.schema([("result", expr.type)]))
    return pl.Series("result", pa.chunked_array([part[0] for part in parts], expr.type))


def stored(series):
    """List a column's values so that equal lists mean equal bits, but for the kind of a NaN."""
    if series.dtype.is_float():
        return [repr(value) for value in series]
    if series.dtype in (pl.Categorical, pl.Enum):
        return series.cast(pl.String).to_list()
    return series.to_physical().to_list()


def outcome(compute, *arguments):
    """Return a column's dtype and `stored` values, or the class of Polars' error."""
    try:
        series = compute(*arguments)
    except POLARS_ERRORS as error:
        return type(error)
    # Arrow's type does not tell an Enum from a Categorical.
    return pl.Categorical if series.dtype == pl.Enum else series.dtype, stored(series)
