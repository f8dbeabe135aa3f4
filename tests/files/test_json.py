import gzip
import json
from datetime import date

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanmem.files import survey
from spanmem.files.opening import open_any, open_json
from tests.files.sources import read_all, read_in_shares

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def saved(tmp_path, monkeypatch):
    def save(text):
        (tmp_path / "a").write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / "a"

    monkeypatch.setattr(survey, "_LEAST_SPAN_BYTES", 16)
    return save


def maybe(values):
    return st.none() | values


numbers = maybe(st.integers(-9, 9) | st.just(0.5))
words = maybe(st.sampled_from(["2024-01-02", "a\nb", "é", ""]))
inner = maybe(st.fixed_dictionaries({"x": numbers}, optional={"y": words}))
optional = {"n": numbers, "s": words, "l": maybe(st.lists(numbers)), "o": inner}
optional["deep"] = maybe(st.lists(maybe(st.lists(inner, max_size=2)), max_size=2))
objects = st.fixed_dictionaries({"id": st.integers(0, 9)}, optional=optional)


@settings(max_examples=60)
@given(st.lists(objects, min_size=1, max_size=8), st.integers(1, 3))
def test_types_and_keys_may_show_late(ctx, saved, rows, size):
    source = open_json(saved("".join(json.dumps(row) + "\n" for row in rows)))
    wanted = pa.array(rows).to_pylist()
    assert read_in_shares(ctx, source, size).to_pylist() == wanted and source.rows == len(rows)


CLEAN = '{"a": 1, "b": "é"}\n{"b": null, "a": 2}\n'


@pytest.mark.parametrize(
    "text",
    [
        CLEAN[:-1],
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n" + " \n" * 20),
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(ctx, saved, text):
    assert read_all(ctx, open_any(saved(text))).to_pydict() == {"a": [1, 2], "b": ["é", None]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN + '\n{"a": 3, "b"', "line 4: this is not JSON"),
        (CLEAN + "null\n", "line 3: this is not an object"),
        (CLEAN + '{"a": "three"}\n', "line 3: .*another type"),
        ('{"a":1}\n{"a":[]}\n', r"line 2: Column\(/a\) changed from number to array"),
        ('{"a": 1, "a": 2}\n', "line 1: .*specified twice"),
        (json.dumps({"a": 1}, indent=1), "line 1: .*one whole object on each line"),
        ('[{"a": 1}]', "this is a JSON array"),
        (CLEAN.encode("cp1252"), "line 1: byte 0xE9 is not UTF-8"),
        ("", "is empty"),
    ],
)
def test_faults_name_their_line_and_cause(saved, text, words):
    with pytest.raises(ValueError, match=words):
        open_json(saved(text))


def test_given_types(ctx, saved):
    path = saved(f'{{"id": {2**64 - 1}, "day": "2024-01-02", "any": 1}}\n{{"any": "one"}}\n')
    schema = pa.schema({"id": pa.uint64(), "day": pa.date32(), "absent": pa.string_view()})
    found = read_all(ctx, open_json(path, schema.names, schema))
    assert found.schema == schema
    assert found.to_pylist()[0] == {"id": 2**64 - 1, "day": date(2024, 1, 2), "absent": None}
    with pytest.warns(UserWarning, match=f"{2**64 - 1} in a is too large for an int64"):
        open_json(saved(f'{{"id": {2**64 - 1}}}'))
    with pytest.raises(KeyError, match="no column 'c' in a; it has a, b"):
        open_json(saved(CLEAN), ["c"])


def test_a_large_file_is_shared_evenly_and_read_within_a_small_allowance(tight, saved):
    source = open_json(saved("".join(f'{{"n": {i}}}\n' for i in range(200_000))), ctx=tight)
    shares = [read_all(tight, source, rank, 3, 256 << 10) for rank in range(3)]
    assert pa.concat_tables(shares)["n"].to_pylist() == list(range(200_000))
    assert min(map(len, shares)) > 50_000
