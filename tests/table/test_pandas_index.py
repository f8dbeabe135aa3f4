import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from spanmem.table.interop import pandas_index


def frame_with(index):
    return pd.DataFrame({"v": np.arange(len(index))}, index)


@pytest.mark.parametrize("make", [pa.Table.from_pandas, pa.RecordBatch.from_pandas])
@pytest.mark.parametrize(
    ("index", "column"),
    [
        (pd.RangeIndex(101, 104, name="id"), "id"),
        (pd.RangeIndex(3, name="id"), "id"),
        (pd.RangeIndex(0, name="id"), "id"),
        (pd.RangeIndex(9, 0, -3), "__index_level_0__"),
        (pd.RangeIndex(5, 8, name="v"), "__index_level_0__"),
    ],
    ids=str,
)
def test_a_range_index_moves_with_its_rows(make, index, column):
    frame = frame_with(index)
    table = pandas_index.with_index_column(make(frame))
    assert table.schema.names == ["v", column]
    found = table.sort_by([("v", "descending")]).to_pandas()
    pd.testing.assert_frame_equal(found, frame[::-1])


def test_the_default_index_adds_a_column_only_if_asked():
    table = pa.table(frame_with(pd.RangeIndex(3)))
    assert pandas_index.with_index_column(table).equals(table, check_metadata=True)
    labelled = pandas_index.with_index_column(table, even_default=True)
    assert labelled[1:].to_pandas().index.tolist() == [1, 2]


def test_a_range_of_other_rows_labels_none():
    table = pa.table(frame_with(pd.RangeIndex(101, 105, name="id")))
    half = pandas_index.with_index_column(table[2:])
    assert pa.concat_tables([half, half]).to_pandas().index.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("bounds", "default"),
    [
        ([(0, 3), (0, 2)], True),
        ([(0, 3), (7, 7), (3, 5)], True),
        ([(0, 3), (4, 6)], False),
        ([(3, 5)], False),
    ],
)
def test_slices_of_a_default_index_are_a_default_index(bounds, default):
    schemas = [pa.table(frame_with(pd.RangeIndex(*pair))).schema for pair in bounds]
    assert pandas_index.is_default([*map(pandas_index.stated_range, schemas)]) == default


@pytest.mark.parametrize("names", [[0, 1], pd.MultiIndex.from_tuples([("a", 1), ("a", 2)])])
def test_pandas_reads_a_column_added_beside_names_that_are_not_text(names):
    table = pa.table(pd.DataFrame([[1, 2]], columns=names)).append_column("total", [[3]])
    table = table.replace_schema_metadata(pandas_index.restated(table.schema).metadata)
    assert table.to_pandas()["total"].tolist() == [3]


@pytest.mark.parametrize("text", ["{", "[]", '{"columns": [1], "index_columns": []}'])
def test_metadata_of_another_form_is_left_alone(text):
    table = pa.table({"v": [1]}, metadata={"pandas": text})
    assert pandas_index.with_index_column(table).equals(table, check_metadata=True)
    assert pandas_index.restated(table.schema, ["v"]).metadata == table.schema.metadata
