"""Converts between Polars' dtypes and Arrow's types.

A String is a large string, and a List a large list. A Categorical or an Enum is a dictionary, whose
type does not say what the Enum's categories are.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl
import pyarrow as pa

from spanmem.errors import Unsupported
from spanmem.query.functions.polars_forms import arrow_type, polars_dtype

_NOT_HELD = (pl.Int128, pl.UInt128, pl.Object, pl.Unknown, pl.BaseExtension)


def to_arrow(dtype: Any) -> pa.DataType:
    """Return the Arrow type of a dtype. Raises `Unsupported` if there is none."""
    for part in parts_of(dtype):
        if issubclass(part.base_type(), _NOT_HELD):
            raise Unsupported(f"the type {part}")
    return arrow_type(dtype)


def to_arrow_schema(schema: Mapping[str, Any]) -> pa.Schema:
    """Return the Arrow schema of Polars' names and dtypes."""
    return pa.schema([(name, to_arrow(dtype)) for name, dtype in schema.items()])


def to_polars(type: pa.DataType) -> Any:
    """Return the dtype that Polars gives an array. A dictionary of text is a Categorical."""
    try:
        return polars_dtype(type)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, pa.ArrowException):
        raise Unsupported(f"the type {type}, which Polars does not have") from None


def parts_of(dtype: Any) -> Iterator[Any]:
    """Yield a dtype, and all that are nested in it."""
    yield dtype
    if isinstance(dtype, pl.List | pl.Array):
        yield from parts_of(dtype.inner)
    elif isinstance(dtype, pl.Struct):
        for field in dtype.fields:
            yield from parts_of(field.dtype)
