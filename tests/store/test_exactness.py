"""A store holds the values that it was given, or refuses them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from tests.store.file_checks import check, check_and_close, refused, tensor_of


def test_an_id_or_a_key_in_two_rows_is_refused(session):
    def job(ctx):
        own = {"id": [10 + ctx.rank], "x": [1.0]}
        if ctx.rank == 0:
            own = {"id": [10, 9 + ctx.size], "x": [1.0, 2.0]}
        ds, words = sm.from_arrow(own), f"'id' .* has {9 + ctx.size} in 2 rows.*distinct"
        refused(ValueError, words, sm.DistTensor.from_dataset, ds, "x", "id")
        refused(ValueError, words, sm.KVStore.from_dataset, ds, "x", "id")
        with sm.KVStore.from_dataset(ds.distinct("id", keep="first"), "x", "id") as kv:
            assert kv.count() == ctx.size

    session.run(job)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array([2**60 + 1]), pa.array([1.5])),
        (pa.array([2**63 - 1]), pa.array([1.5], pa.float32())),
        (pa.array([2**64 - 1], pa.uint64()), pa.array([-1])),
    ],
)
def test_the_default_dtype_rounds_no_integer(ctx, tmp_path, first, second):
    table, path = pa.table({"a": first, "b": second}), tmp_path / "in.parquet"
    pq.write_table(table, path)
    words = f"has {first[0]}, which float64 cannot hold"
    refused(ValueError, words, sm.DistTensor.from_parquet, path)
    refused(ValueError, words, sm.DistTensor.from_dataset, sm.from_arrow(table), ["a", "b"])
    rounded = np.array([[first[0].as_py(), second[0].as_py()]], "float64")
    check_and_close(sm.DistTensor.from_parquet(path, dtype="float64"), rounded)


@pytest.mark.parametrize(
    ("source", "held", "dtype", "changed"),
    [
        ("int64", 2**63 - 1, "uint64", -1),
        ("uint64", 2**63 - 1, "int64", 2**63),
        ("int16", 127, "int8", 128),
        ("int8", 1, "bool", 2),
        ("float32", 255, "uint8", 256),
        ("float32", -(2.0**31), "int32", 2.0**31),
        ("float64", 2.0**62, "int64", 2.0**63),
        ("float64", 3, "uint16", -1),
        ("float16", 3, "int32", float("nan")),
        ("float32", float("inf"), "float16", 1e6),
        ("int32", 2049, "float16", 70_000),
        ("float64", 0.1, "bfloat16", 1e300),
        ("float64", 0.1, "complex64", 1e300),
    ],
)
def test_a_column_is_converted_only_if_its_values_fit(ctx, source, held, dtype, changed):
    def load(value):
        ds = sm.from_arrow({"a": np.array([0, value], source)})
        return sm.DistTensor.from_dataset(ds, "a", dtype=dtype)

    check_and_close(load(held), np.array([0, held], source).astype(dtype))
    refused(ValueError, f"which {dtype} cannot hold", load, changed)


def test_large_integers_that_a_float_holds_are_kept(ctx):
    ds = sm.from_arrow({"a": [2**60, -(2**63)], "b": [0.5, 1.5]})
    expected = np.array([[2.0**60, 0.5], [-(2.0**63), 1.5]])
    check_and_close(sm.DistTensor.from_dataset(ds, ["a", "b"]), expected)


@pytest.mark.parametrize(
    ("dtype", "rows"), [("float16", [1.0, 1e6]), ("float32", [1e39, 0]), ("uint64", [-1, 2**63])]
)
def test_a_list_of_rows_beyond_the_dtypes_range_is_refused(ctx, dtype, rows):
    with sm.DistTensor(2, dtype) as x:
        refused(TypeError, "do not fit", x.scatter, [0, 1], rows)
        check(x, np.zeros(2, dtype))


def test_a_lone_negative_index_counts_from_the_end(pair):
    def job(ctx):
        expected = np.arange(10.0).reshape(5, 2)
        with tensor_of(expected) as x:
            for index in -1, np.int8(-5):
                assert x[index].tolist() == expected[index].tolist()
            x[-2] = expected[-2] = [7.0, 7.0]
            refused(IndexError, "5 rows", x.__getitem__, -6 if ctx.rank else 0)
            assert x[[-1]].tolist() == [[0, 0]]
            check(x, expected)

    pair.run(job)


def folder_of(path, *tables):
    path.mkdir()
    for number, table in enumerate(tables):
        pq.write_table(pa.table(table), path / f"part-{number}.parquet")
    return path


def test_files_with_differing_columns_give_rows_by_name_or_are_refused(pair, tmp_path):
    small = pa.array([1], pa.int8())
    reordered = folder_of(tmp_path / "reordered", {"a": [1], "b": [2]}, {"b": [4], "a": [3]})
    widened = folder_of(tmp_path / "widened", {"a": small}, {"a": [400]})
    added = folder_of(tmp_path / "added", {"a": [1]}, {"b": [4], "a": [3]})
    all_null = folder_of(tmp_path / "all_null", {"a": [1]}, {"a": [None]})
    apart = folder_of(tmp_path / "apart", {"a": [1]}, {"b": [2]})
    mixed = folder_of(tmp_path / "mixed", {"a": [1], "b": [2]}, {"a": [2.5], "b": [3]})
    ragged = folder_of(tmp_path / "ragged", {"a": [[1, 2]]}, {"a": [[1, 2, 3]]})

    def job(ctx):
        load = sm.DistTensor.from_parquet
        check_and_close(load(reordered), np.array([[1, 2], [3, 4]]))
        check_and_close(load(reordered, ["b", "a"]), np.array([[2, 1], [4, 3]]))
        check_and_close(load(widened, "a"), np.array([1, 400]))
        check_and_close(load(added, "a"), np.array([1, 3]))
        check_and_close(load(mixed, "b"), np.array([2, 3]))
        refused(ValueError, "schema=", load, mixed, "a")
        check_and_close(load(mixed, "a", schema={"a": pa.float64()}), np.array([1, 2.5]))
        for folder, columns in (added, None), (added, "b"), (all_null, "a"), (apart, "a"):
            refused(ValueError, "has a null", load, folder, columns)
        refused(ValueError, "schemas disagree", load, apart)
        refused(ValueError, "all must be of one length", load, ragged, "a")

    pair.run(job)


def test_neither_a_pandas_index_nor_a_folders_name_is_a_feature(ctx, tmp_path):
    for year, index in (
        (2020, pd.RangeIndex(5, 7, name="row")),
        (2021, pd.Index([9, 8], name="row")),
    ):
        (tmp_path / f"year={year}").mkdir()
        frame = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]}, index)
        frame.to_parquet(tmp_path / f"year={year}" / "part.parquet")
    rows = np.array([[1.0, 3.0], [2.0, 4.0]])
    for path in tmp_path.glob("*/part.parquet"):
        check_and_close(sm.DistTensor.from_parquet(path), rows)
    check_and_close(sm.DistTensor.from_parquet(tmp_path), np.tile(rows, (2, 1)))
