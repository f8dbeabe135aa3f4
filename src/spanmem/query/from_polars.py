"""`from_polars`. Its translation lies in `spanmem.polars`, which is loaded when it is called."""

import importlib
from typing import TYPE_CHECKING

from spanmem.context import Context, resolve
from spanmem.query.dataset import Dataset

if TYPE_CHECKING:
    from polars import DataFrame, LazyFrame


def from_polars(frame: "LazyFrame | DataFrame", ctx: Context | None = None) -> Dataset:
    """Make a dataset of a Polars query. Raises `Unsupported` if that cannot be translated.

    Every rank gives the same query, and a frame in memory is the same whole table on each. This
    runs nothing, and waits for no other rank.
    """
    ctx = resolve(ctx)
    translator = importlib.import_module("spanmem.polars._dataset_steps")
    return Dataset.from_plan(ctx, translator.plan_of(frame, ctx))
