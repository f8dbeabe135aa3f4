"""Every column is written and read back, or is refused by its name."""

import os

import pyarrow as pa
import pytest

import spanmem as sm
from tests import samples

IS_PYARROW_25 = pa.__version__.startswith("25.")  # which cannot read null lists of fixed size
VIEW = pa.string_view()
MORE = [
    pa.timestamp("s"),
    pa.decimal128(5, -2),
    pa.binary(0),
    pa.list_(pa.int8(), 0),
    pa.dictionary(pa.uint32(), VIEW),
    pa.list_(pa.struct([("a", VIEW), ("b", pa.map_(pa.int32(), VIEW))])),
]
NOT_IN_PARQUET = (
    *("month_day_nano", "run_end", "sparse_union", "dense_union", "struct<>"),
    *("decimal128(5, -2)", "fixed_size_binary[0]", "fixed_size_list<item: int8>[0]"),
    *("dictionary<values=list", "dictionary<values=double, indices=uint32, ordered=1>"),
)


def test_every_type_is_written_or_refused_by_name(ctx, tmp_path):
    for number, type in enumerate([*samples.FLAT, *samples.NESTED, *MORE]):
        nulls = 0 if "<item: dictionary" in str(type) else 0.2
        table = samples.table(number, [pa.int8(), type], 1500, nulls)
        folder = tmp_path / str(number)
        has_fixed_lists = "fixed_size_list" in str(type) or "tensor" in str(type)
        if str(type).startswith(NOT_IN_PARQUET) or (has_fixed_lists and IS_PYARROW_25):
            with pytest.raises((TypeError, ValueError), match=r"column 'c1' .*cannot be written"):
                sm.from_arrow(table).write_parquet(folder)
            assert not folder.exists()
        else:
            sm.from_arrow(table).write_parquet(folder)
            assert repr(sm.read_parquet(folder).collect().to_pylist()) == repr(table.to_pylist())


@pytest.mark.parametrize(
    "values",
    [
        pa.array([1 << 62], pa.timestamp("s")),
        pa.ListArray.from_arrays([0, 1], pa.DictionaryArray.from_arrays([0], ["a", None])),
    ],
    ids=["past the last millisecond", "a null entry in a nested dictionary"],
)
def test_a_value_that_cannot_be_written_is_refused_by_its_column(ctx, tmp_path, values):
    with pytest.raises(ValueError, match="column 'odd' cannot be written as Parquet"):
        sm.from_arrow({"k": [1], "odd": values}).write_parquet(tmp_path / "out")
    assert os.listdir(tmp_path) == []


def test_what_polars_hands_over_is_written(ctx, tmp_path):
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame(
        {
            "category": pl.Series(["b", None, "a"], dtype=pl.Categorical),
            "level": pl.Series(["low", "high", None], dtype=pl.Enum(["low", "high"])),
            "person": [{"name": "Al", "tags": ["x"]}, None, {"name": None, "tags": []}],
        }
    )
    sm.from_arrow(frame).write_parquet(tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out").to_dicts() == frame.to_dicts()
