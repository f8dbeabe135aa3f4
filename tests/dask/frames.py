"""Frames of every dtype, and their partitions."""

import datetime as dt
from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa


def keys(picks):
    """A column of each dtype that can be a key. Those that can hold a null have one for pick 0."""
    number = pd.Series(picks, dtype="int64")
    text = pd.Series([f"naïve {pick}" if pick else None for pick in picks], dtype=object)
    some = number.where(number > 0)
    time = pd.to_datetime(some, unit="D").astype("datetime64[ns]")
    decimals = [Decimal(int(pick)) / 4 if pick else None for pick in picks]
    dates = [dt.date(2000, 1, 1) + dt.timedelta(int(pick)) if pick else None for pick in picks]
    words = pd.CategoricalDtype([f"naïve {pick}" for pick in range(40, 0, -1)], ordered=True)
    return pd.DataFrame(
        {
            "int8": (number - 3).astype("int8"),
            "int32": number.astype("int32"),
            "int64": number,
            "uint64": number.astype("uint64") + np.uint64(2**63),
            "bool": number % 2 == 0,
            "float32": (some / 2).astype("float32"),
            "float64": (some / 2).astype("float64"),
            "Int16": some.astype("Int16"),
            "Float64": (some / 2).astype("Float64"),
            "boolean": (some.astype("Int16") > 2).astype("boolean"),
            "object": text,
            "string": text.astype("string[python]"),
            "arrow_string": text.astype("string[pyarrow]"),
            "category": text.astype(words),
            "int_category": number.astype(pd.CategoricalDtype(range(41))),
            "naive": time,
            "seconds": time.astype("datetime64[s]"),
            "zoned": time.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
            "utc": time.dt.tz_localize("UTC").dt.as_unit("ms"),
            "duration": time - pd.Timestamp(0),
            "period": time.dt.to_period("D"),
            "arrow_int": some.astype("int64[pyarrow]"),
            "decimal": pd.Series(decimals, dtype=pd.ArrowDtype(pa.decimal128(9, 2))),
            "fine_decimal": pd.Series(decimals, dtype=pd.ArrowDtype(pa.decimal128(20, 5))),
            "date": pd.Series(dates, dtype=pd.ArrowDtype(pa.date32())),
            "object_date": pd.Series(dates, dtype=object),
        }
    )


def everything(rows, seed=0):
    """With columns that can only be carried too."""
    picks = np.random.default_rng(seed).integers(0, 40, rows)
    lists = pd.ArrowDtype(pa.list_(pa.int64()))
    return keys(picks).assign(
        anything=pd.Series([[{"a": p}, p, str(p), None][p % 4] for p in picks], dtype=object),
        lists=pd.Series([[p] * (p % 3) for p in picks], dtype=lists),
        complex=picks * 1j,
        half=picks.astype("float16"),
        interval=pd.arrays.IntervalArray.from_arrays(picks, picks + 1),
        sparse=pd.arrays.SparseArray(picks % 2),
    )


def of_parts(parts, meta=None):
    """Exactly these partitions, where Dask would sort them and turn objects into strings."""
    meta = parts[0].iloc[:0] if meta is None else meta
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_map(lambda n: parts[n], range(len(parts)), meta=meta, enforce_metadata=False)


def cut(frame, count, seed=0):
    """Into uneven partitions, some perhaps empty."""
    ends = [0, *sorted(np.random.default_rng(seed).integers(0, len(frame) + 1, count - 1)), None]
    return of_parts([frame.iloc[ends[n] : ends[n + 1]] for n in range(count)])


def parts_of(ddf, scheduler="sync"):
    return dask.compute(*ddf.to_delayed(), scheduler=scheduler)


def numbered(number, rows=1000, distinct=5000):
    """A partition whose rows have ids of their own."""
    ids = np.arange(number * rows, (number + 1) * rows)
    return pd.DataFrame({"key": ids * 7919 % distinct, "id": ids, "x": ids / 2}, index=-ids)


def values(frame):
    return frame.astype(object).where(frame.notna(), None).to_numpy().tolist()


def assert_same_rows(found, wanted, **options):
    """In any order."""

    def ordered(frame):
        rows = values(frame)
        order = sorted(range(len(rows)), key=lambda row: repr(rows[row]))
        return frame.iloc[order].reset_index(drop=True)

    pd.testing.assert_frame_equal(ordered(found), ordered(wanted), **options)
