"""`spanmem.dask.merge` on indexes, and on numbers that pandas would round."""

import itertools
from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from spanmem.dask import merge, shuffle
from tests.dask import frames

pytestmark = pytest.mark.slow

HOWS = ["inner", "left", "right", "outer"]
BIG = 2**60


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="sync"):
        yield


def records(frame):
    """Return the rows as Python values, which compare exactly, with None for each null."""
    return sorted(frames.values(frame), key=lambda row: [(v is None, v or 0) for v in row])


def test_integers_that_are_equal_only_as_floats_do_not_match():
    left = pd.DataFrame({"key": np.array([BIG, 1, BIG], "int64"), "l": 1})
    right = pd.DataFrame({"key": np.array([BIG + 2, 2, BIG + 2], "uint64"), "r": 1})
    for count in (None, 1, 2, 3, 8):
        assert len(merge(left, right, "key", npartitions=count).compute()) == 0


SIGNED = [-(2**63), -1, 0, 3, 2**53, 2**53 + 1, BIG, BIG + 1, 2**63 - 1]
UNSIGNED = [0, 3, 2**53 + 1, BIG, BIG + 2, 2**63 - 1, 2**63, 2**64 - 1]
FLOATS = [-(2.0**63), -1.0, -0.0, 0.5, 2.0**53, float(BIG), 2.0**63, 2.0**64, np.inf, None]
NUMBERS = {
    "int64": pd.Series(SIGNED, dtype="int64"),
    "natural": pd.Series(SIGNED[2:], dtype="int64"),
    "Int64": pd.Series([*SIGNED, None], dtype="Int64"),
    "arrow_int": pd.Series([*SIGNED, None], dtype="int64[pyarrow]"),
    "category": pd.Series([*SIGNED, None], dtype="Int64").astype(pd.CategoricalDtype(SIGNED)),
    "int32": pd.Series([-1, 3, 2**24, 2**24 + 1], dtype="int32"),
    "uint64": pd.Series(UNSIGNED, dtype="uint64"),
    "UInt64": pd.Series([*UNSIGNED[:-2], None], dtype="UInt64"),
    "float64": pd.Series(FLOATS, dtype="float64"),
    "arrow_float": pd.Series([0.0, *FLOATS[3:]], dtype="double[pyarrow]"),
    "Float64": pd.Series(FLOATS, dtype="Float64"),
    "float32": pd.Series([*FLOATS, 2.0**24], dtype="float32"),
}


def python_values(column):
    if isinstance(column.dtype, pd.CategoricalDtype):
        return [None if code < 0 else SIGNED[code] for code in column.cat.codes]
    return [None if pd.isna(value) else value for value in column.tolist()]


def joined_in_python(left_keys, right_keys, how):
    """Return the key, left position and right position of each row of a join."""
    lefts, rights = list(enumerate(left_keys)), list(enumerate(right_keys))
    rows = [[key, i, j] for i, key in lefts for j, other in rights if key == other]
    if how in ("left", "outer"):
        rows += [[key, i, None] for i, key in lefts if key not in right_keys]
    if how in ("right", "outer"):
        rows += [[key, None, j] for j, key in rights if key not in left_keys]
    return records(pd.DataFrame(rows, dtype=object))


@pytest.mark.parametrize("pair", list(itertools.combinations(NUMBERS, 2)), ids="-".join)
def test_numbers_of_two_dtypes_match_by_exact_value(pair):
    left = pd.DataFrame({"key": NUMBERS[pair[0]]}).assign(l=lambda f: f.index)
    right = pd.DataFrame({"key": NUMBERS[pair[1]]}).assign(r=lambda f: f.index)
    keys = python_values(left["key"]), python_values(right["key"])
    for how, count in [("inner", 1), ("left", 3), ("right", 2), ("outer", 5)]:
        found = merge(frames.cut(left, 2), right, "key", how, npartitions=count).compute()
        assert records(found) == joined_in_python(*keys, how)
    kept = merge(frames.cut(left, 2), right, "key", "semi").compute()
    assert list(kept["l"]) == [row for row, key in enumerate(keys[0]) if key in keys[1]]


@pytest.mark.parametrize("count", [None, 1, 7])
def test_wide_integers_keep_their_digits_beside_nulls(count, tmp_path):
    left = pd.DataFrame({"key": range(6)})
    right = pd.DataFrame({"key": [0, 1, 2], "id": [BIG + 1, BIG + 2, 5]})
    result = merge(frames.cut(left, 3), right, "key", "left", npartitions=count)
    wanted = [[0, BIG + 1], [1, BIG + 2], [2, 5], [3, None], [4, None], [5, None]]
    assert records(result.compute()) == wanted
    result.to_parquet(tmp_path, write_index=False)
    assert records(pd.read_parquet(tmp_path, dtype_backend="numpy_nullable")) == wanted
    names = pd.DataFrame({"id": [BIG + 2, BIG + 3], "name": [1, 2]})
    assert records(merge(result, names, "id", npartitions=3).compute()) == [[1, BIG + 2, 1]]
    all_matched = merge(frames.cut(left[:3], 2), right, "key", "left", npartitions=count)
    frames.assert_same_rows(all_matched.compute(), right)


def test_a_shuffle_keeps_wide_integers_where_another_partition_has_floats():
    parts = [pd.DataFrame({"id": ids, "key": 0}, index=ids) for ids in ([BIG + 1], [np.nan, 2])]
    found = shuffle(frames.of_parts(parts), "key", 1).compute()
    assert records(found) == [[2, 0], [BIG + 1, 0], [None, 0]]
    assert found.index[0] == BIG + 1


def test_a_pandas_frame_keeps_its_objects():
    right = pd.DataFrame({"key": [1, 2], "price": [Decimal("1.50"), Decimal(2)], "tags": [[1], []]})
    found = merge(dd.from_dict({"key": [1, 2]}, npartitions=2), right, "key").compute()
    frames.assert_same_rows(found, right)


LEFT = pd.DataFrame({"a": np.arange(30) % 7, "b": list("xyz") * 10, "l": range(30), "v": 1.5})
LEFT.index = pd.Index(np.arange(30) * 3, name="row")
RIGHT = pd.DataFrame({"c": np.arange(12) % 9 + 2, "b": list("wx") * 6, "v": range(12)})
RIGHT.index = pd.Index(list("abcdefghijkl"))
BOTH = {"left_index": True, "right_index": True}
INDEXED = {
    "a column and an index": (LEFT, RIGHT.set_index("c"), {"left_on": "a", "right_index": True}),
    "an index and a column": (LEFT.set_index("a"), RIGHT, {"left_index": True, "right_on": "c"}),
    "two indexes": (LEFT.set_index("a"), RIGHT.set_index("c"), BOTH),
    "two unnamed indexes": (
        LEFT.set_index("b").rename_axis(None),
        RIGHT.set_index("b").rename_axis(None),
        BOTH | {"indicator": True},
    ),
    "a key with a namesake": (
        LEFT,
        RIGHT.set_index("c").assign(a=-1),
        {"left_on": "a", "right_index": True},
    ),
    "a namesake with no suffix": (
        LEFT.set_index("a").assign(c=-1),
        RIGHT,
        {"left_index": True, "right_on": "c", "suffixes": (None, "_r")},
    ),
    "a named level and an index": (
        LEFT.set_index("a"),
        RIGHT.set_index("c"),
        {"left_on": "a", "right_index": True},
    ),
    "columns and two levels": (
        LEFT.set_index("l"),
        RIGHT.set_index(["c", "b"]).query("v in (1, 3, 5)"),
        {"left_on": ["a", "b"], "right_index": True},
    ),
    "two levels on both sides": (
        LEFT.set_index(["a", "b"]),
        RIGHT.rename(columns={"c": "a"}).set_index(["a", "b"]),
        BOTH,
    ),
    "a level named on both sides": (
        LEFT.set_index("b"),
        RIGHT.set_index("b"),
        {"on": "b"},
    ),
    "a series": (LEFT, RIGHT.set_index("c")["v"], {"left_on": "a", "right_index": True}),
}


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("case", INDEXED)
def test_joins_on_indexes_give_pandas_columns_and_index(case, how):
    left, right, options = INDEXED[case]
    wanted = left.merge(right, how, **options)
    if case == "columns and two levels" and how in ("right", "outer"):
        # pandas labels a row that has no left row as the last left row, but only for two levels.
        wanted.index = wanted.index.where(wanted["v_x"].notna())
    for lefts, rights, count in [(3, 1, None), (1, 2, None), (3, 2, 11)]:
        sides = frames.cut(left, lefts), frames.cut(right, rights)
        result = merge(*sides, how=how, npartitions=count, **options)
        found = result.compute()
        assert found.index.names == wanted.index.names
        assert list(result.columns) == list(wanted.columns)
        frames.assert_same_rows(found.reset_index(), wanted.reset_index())
    last = wanted.columns[-1:].tolist()
    frames.assert_same_rows(result[last].compute().reset_index(), wanted[last].reset_index())


@pytest.mark.parametrize("how", ["semi", "anti"])
def test_filtering_on_an_index_keeps_the_left_index(how):
    right = RIGHT.set_index("c")
    wanted = LEFT[LEFT["a"].isin(right.index) == (how == "semi")]
    found = merge(frames.cut(LEFT, 3), frames.cut(right, 2), how=how, left_on="a", right_index=True)
    pd.testing.assert_frame_equal(found.compute().sort_index(), wanted)
    found = merge(frames.cut(LEFT.set_index("a"), 3), right, how=how, **BOTH)
    pd.testing.assert_frame_equal(found.compute(), wanted.set_index("a"))


@pytest.mark.parametrize("how", ["inner", "left"])
def test_looking_up_a_small_index_keeps_the_divisions(how):
    numbers = LEFT[["a", "l"]]
    left, right = dd.from_pandas(numbers, 3), RIGHT.set_index("c")
    options = {"how": how, "left_on": "a", "right_index": True}
    result = merge(left, right, **options)
    assert result.divisions == left.divisions
    pd.testing.assert_frame_equal(
        result.loc[9:60].compute(), numbers.merge(right, **options).loc[9:60]
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"left_index": True}, ValueError, "the right dataframe has no key"),
        ({"on": "v", "right_index": True}, ValueError, "either with on"),
        (BOTH | {"left_on": "a"}, ValueError, "either left_on or left_index"),
        (BOTH, ValueError, r"levels \['row'\] and the right \['c', 'b'\]; call reset_index"),
        ({"left_on": "a", "right_index": True}, ValueError, "the right index has 2 levels"),
        ({"left_on": ["b", "a"], "right_index": True}, TypeError, "right key <index level 0>"),
        ({"left_on": "a", "right_index": "c"}, TypeError, "True or False"),
        ({"on": "v", "indicator": "l"}, ValueError, "there is a column 'l' already"),
    ],
)
def test_bad_arguments_fail_when_the_graph_is_built(options, error, message):
    with pytest.raises(error, match=message):
        merge(LEFT, RIGHT.set_index(["c", "b"]), **options)
