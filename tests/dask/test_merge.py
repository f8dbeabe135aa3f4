"""`spanmem.dask.merge` against pandas."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanmem.dask import merge
from tests.dask import frames

pytestmark = pytest.mark.filterwarnings("ignore:You are merging on int and float")

HOWS = ["inner", "left", "right", "outer", "semi", "anti"]
KEYS = frames.keys(np.arange(12))
KEYS["other_category"] = KEYS["object"].astype("category")
PAIRS = [(name, name) for name in KEYS.columns] + [
    ("int32", "int64"),
    ("int8", "arrow_int"),
    ("int64", "float64"),
    ("float32", "float64"),
    ("int32", "Float64"),
    ("Int16", "int64"),
    ("int_category", "int32"),
    ("category", "other_category"),
    ("category", "object"),
    ("other_category", "arrow_string"),
    ("object", "arrow_string"),
    ("string", "arrow_string"),
    ("naive", "seconds"),
    ("zoned", "utc"),
    ("decimal", "fine_decimal"),
]


def by_pandas(left, right, how, **options):
    if how in ("semi", "anti"):
        matched = left["l"].isin(left.merge(right, **options)["l"])
        return left[matched == (how == "semi")]
    return left.merge(right, how, **options)


def sides(pair, left_picks, right_picks):
    return (
        pd.DataFrame({"key": KEYS[name].iloc[picks].reset_index(drop=True)}).assign(
            **{tag: np.arange(len(picks))}
        )
        for name, picks, tag in zip(pair, (left_picks, right_picks), "lr", strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_keys_of_each_dtype_give_pandas_rows_and_dtypes(pair):
    left, right = sides(pair, [0, 0, 1, 2, 2, 3, 4, 6, 8, 9], [0, 1, 2, 2, 4, 5, 7, 8, 11])
    for how in ("inner", "outer"):
        result = merge(frames.cut(left, 2), frames.cut(right, 2), "key", how, npartitions=5)
        wanted = by_pandas(left, right, how, on="key")
        # For two kinds of text or of decimals, pandas' choice depends on the rows.
        exact = pair[0] == pair[1] or wanted["key"].dtype.kind != "O"
        frames.assert_same_rows(result.compute(scheduler="sync"), wanted, check_dtype=exact)


picks = st.lists(st.integers(0, 11), max_size=12)
counts = st.integers(1, 4)


@pytest.mark.slow
@settings(max_examples=80)
@given(st.sampled_from(PAIRS), st.booleans(), picks, picks, st.sampled_from(HOWS), counts, counts)
def test_any_join_gives_pandas_rows(pair, swap, left_picks, right_picks, how, lefts, rights):
    left, right = sides(pair[::-1] if swap else pair, left_picks, right_picks)
    result = merge(frames.cut(left, lefts), frames.cut(right, rights), on="key", how=how)
    found, wanted = result.compute(scheduler="sync"), by_pandas(left, right, how, on="key")
    assert list(found.columns) == list(result.columns) == list(wanted.columns)

    def rows(frame):
        numbers = frame.drop(columns="key").astype(float).fillna(-1).to_numpy().tolist()
        keys = [None if pd.isna(key) else key for key in frame["key"]]
        return sorted(zip(numbers, keys, strict=True), key=lambda row: row[0])

    assert rows(found) == rows(wanted)


@pytest.mark.parametrize("other", ["category", "int64", "float32"])
def test_categories_that_dask_does_not_know(other):
    left = pd.DataFrame({"key": np.arange(60) % 23, "l": range(60)})
    right = pd.DataFrame({"key": np.arange(10, 40), "r": range(30)})
    first = dd.from_pandas(left, 3).astype({"key": "category"})
    second = dd.from_pandas(right, 2).astype({"key": other})
    for how in ("inner", "outer"):
        found = merge(first, second, "key", how, npartitions=9).compute(scheduler="sync")
        frames.assert_same_rows(found.astype({"key": "int64"}), left.merge(right, how))


LEFT = pd.DataFrame({"a": np.arange(60) % 7, "b": list("xyz") * 20, "l": range(60), "v": 1.5})
RIGHT = pd.DataFrame({"c": np.arange(20) % 9, "b": list("wx") * 10, "v": range(20), 0: True})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "options"),
    [
        ("inner", {}),
        ("left", {"left_on": ["a", "b"], "right_on": ["c", "b"]}),
        ("outer", {"left_on": "a", "right_on": "c", "suffixes": (None, "_r"), "indicator": True}),
        ("right", {"left_on": "a", "right_on": "v"}),
        ("anti", {"left_on": ["a", "b"], "right_on": ["c", "b"]}),
    ],
)
def test_pandas_options_and_then_any_column(how, options):
    result = merge(frames.cut(LEFT, 3), frames.cut(RIGHT, 2), how=how, **options)
    wanted = by_pandas(LEFT, RIGHT, how, **options)
    frames.assert_same_rows(result.compute(scheduler="sync"), wanted, check_dtype=len(wanted) > 0)
    for name in wanted.columns:
        found = result[name].compute(scheduler="sync")
        assert sorted(map(str, found.dropna())) == sorted(map(str, wanted[name].dropna()))


def test_other_names_for_joins():
    left, right = frames.cut(LEFT, 2), frames.cut(RIGHT, 2)
    for name, how in {"full": "outer", "leftsemi": "semi", "leftanti": "anti"}.items():
        found = merge(left, right, "b", name).compute(scheduler="sync")
        frames.assert_same_rows(found, by_pandas(LEFT, RIGHT, how, on="b"))


def test_a_key_may_be_the_index():
    left, right = LEFT.set_index("a"), RIGHT.rename(columns={"c": "a"})
    found = merge(frames.cut(left, 3), frames.cut(right, 2), "a").compute(scheduler="sync")
    frames.assert_same_rows(found, left.merge(right, on="a"))


def test_a_small_side_is_not_shuffled_and_unused_columns_are_not_read():
    asked = []

    def read(number, columns=None):
        asked.append(sorted(columns or []))
        return frames.numbered(number)[columns or slice(None)]

    left = dd.from_map(read, range(4), meta=frames.numbered(0)[:0])
    result = merge(left, pd.DataFrame({"key": range(5000), "one": 1}), "key", "left")
    assert not asked
    parts = frames.parts_of(result[["id", "one"]])
    assert [list(part["id"]) for part in parts] == np.arange(4000).reshape(4, -1).tolist()
    assert asked == [["id", "key"]] * 4
    assert list(result.partitions[2].compute(scheduler="sync")["id"]) == list(range(2000, 3000))


@pytest.mark.parametrize(
    "pair",
    [
        ("int64", "arrow_string"),
        ("object", "float64"),
        ("category", "int64"),
        ("naive", "zoned"),
        ("naive", "int64"),
        ("duration", "naive"),
    ],
    ids="-".join,
)
def test_keys_that_cannot_be_compared_fail_when_the_graph_is_built(pair):
    ddf = frames.cut(KEYS, 2)
    with pytest.raises(TypeError, match="cannot compare") as caught:
        merge(ddf, ddf, left_on=pair[0], right_on=pair[1])
    assert all(f"{name!r}, of type {KEYS[name].dtype}" in str(caught.value) for name in pair)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"on": "a"}, KeyError, "no column 'a' in the right dataframe; it has c, b, v, 0"),
        ({"on": "b", "how": "cross"}, ValueError, "one of inner, .* not 'cross'"),
        ({"on": "b", "left_on": "a"}, ValueError, "either with on"),
        ({"left_on": "a"}, ValueError, "both left_on and right_on"),
        ({"left_on": ["a", "b"], "right_on": "c"}, ValueError, "2 columns and right_on 1"),
        ({"on": "b", "suffixes": "_x"}, TypeError, "a pair"),
        ({"on": "b", "suffixes": (None, None)}, ValueError, "no suffix"),
        ({"on": "b", "how": "semi", "indicator": True}, ValueError, "no indicator"),
    ],
)
def test_bad_arguments_fail_when_the_graph_is_built(options, error, message):
    with pytest.raises(error, match=message):
        merge(frames.cut(LEFT, 2), frames.cut(RIGHT, 2), **options)
