"""Reading JSON Lines: nested types, given types, and errors that name their line."""

import gzip
import json
from datetime import date
from random import Random

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanmem.io.json import inference
from spanmem.io.opening import open_any, open_json
from spanmem.io.text import schema_inference
from tests.io.sources import read_all, read_in_shares

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def saved(tmp_path, monkeypatch):
    def save(text, name="a"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    monkeypatch.setattr(schema_inference, "_MIN_SPLIT_BYTES", 16)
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
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(ctx, saved, text):
    assert read_all(ctx, open_any(saved(text))).to_pydict() == {"a": [1, 2], "b": ["é", None]}


def test_the_suffix_gives_the_compression(ctx, saved):
    data = gzip.compress(CLEAN.encode(), mtime=0)
    assert read_all(ctx, open_any(saved(data, "a.gz")))["a"].to_pylist() == [1, 2]
    with pytest.raises(ValueError, match=r"If it is compressed, end its name in \.gz"):
        open_json(saved(data))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN + '\n{"a": 3, "b"', "line 4: this is not JSON"),
        (CLEAN + "null\n", "line 3: this is not an object"),
        (CLEAN + '{"a": "three"}\n', "line 3: .*another type"),
        ('{"a":1}\n{"a":[]}\n', "line 2: column 'a' .* both numbers and arrays"),
        ('{"a":[{"x":1}]}\n' * 9 + '{"a":[{"x":true}]}', r"line 10: column 'a\[\].x' has another"),
        ('{"a": {"x": null, "\\u0078": 2}}\n', "line 1: the key 'a.x' is specified twice"),
        ('{"a": "\\ud83d"}', "line 1: .*half of a surrogate pair"),
        ('{"a":' + "[" * 100_000 + "]" * 100_000 + "}", "line 1: .*nest more than 48 deep"),
        ('{"a": 007}', "line 1: this is not JSON"),
        ('{"a": 1,}', "line 1: this is not JSON"),
        ('{"a": 1, "a": 2}\n', "line 1: .*specified twice"),
        (json.dumps({"a": 1}, indent=1), "line 1: .*one whole object on each line"),
        ('[{"a": 1}]', "this is a JSON array"),
        (CLEAN.encode("cp1252"), "line 1: byte 0xE9 is not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1: byte 0xFF is not UTF-8; save it as UTF-8"),
        ('{"a": 1}\n'.encode("utf-16-le"), "line 1: this line has a NUL.*save it as UTF-8"),
        ("", "is empty"),
    ],
    ids=lambda value: value[:50],
)
def test_errors_name_their_line_and_cause(saved, text, words):
    with pytest.raises(ValueError, match=words):
        open_json(saved(text))


def test_given_types(ctx, saved):
    path = saved(f'{{"id": {2**64 - 1}, "day": "2024-01-02", "any": 1}}\n{{"any": "one"}}\n')
    schema = pa.schema({"id": pa.uint64(), "day": pa.date32(), "absent": pa.string_view()})
    found = read_all(ctx, open_json(path, schema.names, schema))
    assert found.schema == schema
    assert found.to_pylist()[0] == {"id": 2**64 - 1, "day": date(2024, 1, 2), "absent": None}
    with pytest.raises(KeyError, match="no column 'c' in a; it has a, b"):
        open_json(saved(CLEAN), ["c"])


def test_given_types_apply_at_any_depth(ctx, saved):
    point = pa.struct([("day", pa.date32()), pa.field("n", pa.int8(), nullable=False)])
    schema = pa.schema(
        {
            "points": pa.large_list(point),
            "pair": pa.list_(pa.float32(), 2),
            "tags": pa.list_(pa.dictionary(pa.int8(), pa.string())),
            "any": pa.string(),
        }
    )
    lines = [
        '{"points": [{"n": 1, "day": "2024-01-02"}, null], "pair": [1, 0.5], "any": 1.50}',
        '{"tags": ["a", "b", "a"], "any": true}',
        '{"any": "x"}',
    ]
    rows = [
        {"points": [{"n": 1, "day": date(2024, 1, 2)}, None], "pair": [1, 0.5], "any": "1.50"},
        {"tags": ["a", "b", "a"], "any": "true"},
        {"any": "x"},
    ]
    found = read_all(ctx, open_json(saved("\n".join(lines)), schema.names, schema))
    assert found.to_pylist() == pa.Table.from_pylist(rows, schema).to_pylist()
    for line, words in [
        ('{"points": [{"n": 1}, {}]}', r"line 4: column 'points\[\].n' has no value"),
        ('{"points": [{"n": 300}]}', r"line 4: '300' in column 'points\[\].n' is not of type"),
        ('{"any": {}}', "line 4: column 'any' has an object"),
        ('{"pair": [1]}', "column 'pair' does not fit"),
    ]:
        with pytest.raises(ValueError, match=words):
            read_all(ctx, open_json(saved("\n".join([*lines, line])), schema=schema))
    with pytest.raises(TypeError, match="'any' cannot be read from JSON Lines as map"):
        open_json(saved(CLEAN), schema={"any": pa.map_(pa.string(), pa.int8())})


def test_a_column_that_is_not_chosen_may_hold_anything(ctx, saved):
    path = saved('{"a": 1, "b": [1, "x"]}\n{"a": 2, "b": {"c": 1e999, "c": 0}}\n')
    assert read_all(ctx, open_json(path, ["a"])).to_pydict() == {"a": [1, 2]}


def test_keys_that_are_data_are_refused_before_they_fill_memory(saved, monkeypatch):
    monkeypatch.setattr(inference, "_MAX_PATHS", 50)
    path = saved("".join(f'{{"id": {i}, "scores": {{"user{i}": 1}}}}\n' for i in range(60)))
    with pytest.raises(ValueError, match="over 50 different keys, most in column 'scores'"):
        open_json(path)
    assert open_json(path, ["id"]).rows == 60


@settings(max_examples=50)
@given(st.text(), st.text(), st.floats(), st.booleans())
def test_what_python_writes_is_read_back(ctx, saved, key, text, number, escaped):
    row = {"in": {key.replace("\0", ""): text}, "number": number}
    found = read_all(ctx, open_json(saved(json.dumps(row, ensure_ascii=escaped))))
    assert repr(found.to_pylist()) == repr([row])


@pytest.mark.slow
def test_a_damaged_line_is_refused_just_if_python_refuses_it(saved):
    line = '{"a":[1,-2.5e+3,{}],"b":{"c":"\\u00e9\\n","d":[[],null]},"e":true}'
    random = Random(0)
    for _ in range(250):
        at = random.randrange(1, len(line) - 1)
        new = random.choice(["", *'{}[]",:\\0.e-+ x\t'])
        damaged = line[:at] + new + line[at + random.randrange(2) :]
        try:
            json.loads(damaged)
        except ValueError:
            with pytest.raises(ValueError, match="line 1: this is not JSON"):
                open_json(saved(damaged), ["z"], {"z": pa.int8()})
        else:
            assert open_json(saved(damaged), ["z"], {"z": pa.int8()}).rows == 1


def test_a_large_file_is_shared_evenly_and_read_within_a_small_allowance(tight, saved):
    source = open_json(saved("".join(f'{{"n": {i}}}\n' for i in range(200_000))), ctx=tight)
    shares = [read_all(tight, source, rank, 3, 256 << 10) for rank in range(3)]
    assert pa.concat_tables(shares)["n"].to_pylist() == list(range(200_000))
    assert min(map(len, shares)) > 50_000
