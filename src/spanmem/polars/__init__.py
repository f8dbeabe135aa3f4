"""Polars' lazy queries and its SQL on spanmem: `Engine`."""

from spanmem.query.functions.polars_forms import polars as _import_polars

try:
    _polars = _import_polars()
except ModuleNotFoundError as error:
    raise ImportError("this needs Polars; run pip install 'polars==2.2.*'") from error

from spanmem.polars._private_api import version_error as _version_error

if not hasattr(_polars, "Engine"):
    raise _version_error(f"Polars {_polars.__version__}")

from spanmem.polars._engine import Engine
from spanmem.polars._execution.kept import KeptResult

__all__ = ["Engine", "KeptResult"]
