"""Reading CSV: dialects, headers, compression, types, and errors that name their line."""

import bz2
import csv
import gzip
import io
import lzma
import warnings
import zipfile
from datetime import UTC, date, datetime, time
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanmem as sm
from spanmem.io.opening import open_any, open_csv
from spanmem.io.text import schema_inference
from tests.io.sources import read_all, read_in_shares

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = 'id,name,price\n1,Zoë,1.5\n2,"say ""hi""",-20.25\n3,,\n'
WANTED = {"id": [1, 2, 3], "name": ["Zoë", 'say "hi"', None], "price": [1.5, -20.25, None]}
SAVED = {
    "clean": CLEAN,
    "no last line end": CLEAN[:-1],
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "spaces": CLEAN.replace(",", ", "),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "empty lines": "\n,,\n" + CLEAN.replace("\n", "\n\n  \n"),
    "comments": '# made by me, today, "by hand\n#\n' + CLEAN + "# the end\n",
    "a comment as wide as the table": "#made by me, today, by hand\n" + CLEAN,
    "NumPy's header": "# " + CLEAN,
    "title": "Prices, 2024\nDraft\n\n" + CLEAN,
    "a title with a comma": "Prices, 2024\n" + CLEAN,
    "padded title": "Prices,,\n,,\n" + CLEAN,
    "closing separators": CLEAN.replace("\n", ",\n"),
    "a closing separator in the header": CLEAN.replace("\n", ",\n", 1),
    "closing separators in the rows": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "a closing separator in one row": CLEAN.replace("1.5", "1.5,"),
    "numbers in quotes": CLEAN.replace("1.5", '"1.5"').replace("3,,", '"3",,""'),
    "missing values": CLEAN.replace("3,,", "3,,N/A"),
}
COMPRESSED = {
    "gz": gzip.compress(CLEAN[:9].encode(), mtime=0) + gzip.compress(CLEAN[9:].encode(), mtime=0),
    "bz2": bz2.compress(CLEAN.encode()),
    "zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "lz4": pa.compress(CLEAN.encode(), "lz4", asbytes=True),
}


@pytest.fixture
def saved(tmp_path):
    def save(text, name="a.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return save


@pytest.fixture
def short_splits(monkeypatch):
    monkeypatch.setattr(schema_inference, "_MIN_SPLIT_BYTES", 16)


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(ctx, saved, short_splits, how):
    source = open_any(saved(SAVED[how]))
    assert read_in_shares(ctx, source, 2).to_pydict() == WANTED
    assert source.rows == 3 and source.schema.types == [pa.int64(), pa.string(), pa.float64()]


@pytest.mark.parametrize("suffix", COMPRESSED)
def test_the_suffix_gives_the_compression(ctx, saved, short_splits, suffix):
    for name in (f"a.csv.{suffix}", f"B.CSV.{suffix.upper()}", f"c.{suffix}"):
        source = open_any(saved(COMPRESSED[suffix], name))
        assert read_in_shares(ctx, source, 2).to_pydict() == WANTED


@pytest.mark.parametrize("suffix", COMPRESSED)
@pytest.mark.parametrize("open_file", [open_csv, open_any])
def test_a_compressed_file_without_its_suffix_is_refused(saved, open_file, suffix):
    with pytest.raises(ValueError, match=r"a\.csv.*If it is compressed, end its name in \.gz"):
        open_file(saved(COMPRESSED[suffix]))


@pytest.mark.parametrize("data", [COMPRESSED["gz"][:-12], CLEAN], ids=["cut off", "plain"])
def test_a_file_that_does_not_fit_its_suffix_is_refused(saved, data):
    with pytest.raises(sm.DamagedData, match="is cut off, damaged or not gzip"):
        open_csv(saved(data, "a.csv.gz"))


def test_archives_and_workbooks_are_refused(saved, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("xl/worksheets/sheet1.xml", CLEAN)
    for path in (tmp_path / "a.xlsx", saved(lzma.compress(CLEAN.encode()), "a.csv.xz")):
        with pytest.raises(ValueError, match="Unpack any other archive, and export an Excel"):
            open_csv(path)


def test_a_character_may_straddle_the_end_of_the_sample(ctx, saved):
    for header in ("a", "ab", "abc"):
        path = saved(f"{header}\n" + "é\n" * 30_000)
        assert read_all(ctx, open_csv(path))[header].to_pylist() == ["é"] * 30_000


@pytest.mark.parametrize(
    ("text", "options", "wanted"),
    [
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}, WANTED),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}, WANTED),
        (CLEAN.replace(",", "^"), {"separator": "^"}, WANTED),
        ("a,b,c\n" + CLEAN, {"skip_lines": 1}, WANTED),
        (CLEAN.partition("\n")[2], {"header": list(WANTED)}, WANTED),
        ("1,2\n3,4\n", {"header": False}, {"column0": [1, 3], "column1": [2, 4]}),
        ("1,2\n3,4\n", {"header": True}, {"1": [3], "2": [4]}),
        ("land,2023,2024\nx,1,2\n", {}, {"land": ["x"], "2023": [1], "2024": [2]}),
        (",a,a\n0,1,2\n", {}, {"column0": [0], "a": [1], "a_1": [2]}),
        ("#,tag\n1,#a\n", {}, {"#": [1], "tag": ["#a"]}),
        ("colour,n\n#fff,1\n", {}, {"colour": ["#fff"], "n": [1]}),
        ("colour\n#fff\nred\n", {}, {"colour": ["#fff", "red"]}),
        ('a\tb\n"x" y\t"\n', {"quote": None}, {"a": ['"x" y'], "b": ['"']}),
        ('a,b\n5" nail,""\n', {}, {"a": ['5" nail'], "b": [""]}),
        ("a,b\n,\n1,2\n", {"keep_empty_rows": True}, {"a": [None, 1], "b": [None, 2]}),
        ("a\n1\n\n2\n", {"keep_empty_rows": True}, {"a": [1, None, 2]}),
        ("a,b\n,\n1,2\n,\n", {"keep_empty_rows": False}, {"a": [1], "b": [2]}),
        ("#,tag\n#1,a\n#2,b\n", {}, {"#": ["#1", "#2"], "tag": ["a", "b"]}),
        ("#fff\n#000\nred\n", {"header": ["c"]}, {"c": ["#fff", "#000", "red"]}),
        ("#1,5\nb,6\n", {"header": ["k", "n"]}, {"k": ["#1", "b"], "n": [5, 6]}),
        ("# x,y\n1,2\n", {"header": ["k", "n"]}, {"k": [1], "n": [2]}),
        (
            ",\n1,2\n",
            {"header": ["k", "n"], "keep_empty_rows": True},
            {"k": [None, 1], "n": [None, 2]},
        ),
        ("Staff\n\nfirst,last\nAda,Byron\n", {}, {"first": ["Ada"], "last": ["Byron"]}),
        ("a;b\n1.234,5;1.000\n", {"decimal": ","}, {"a": [1234.5], "b": [1000]}),
        ('a,b\n"1,234.5",1.000\n', {"decimal": "."}, {"a": [1234.5], "b": [1.0]}),
        ("a;b\n1,234;0,5\n", {}, {"a": [1.234], "b": [0.5]}),
        ("d\n01/02/2024\n", {"date_format": "%d/%m/%Y"}, {"d": [date(2024, 2, 1)]}),
        (
            "d\n1/2/24 3:04\n",
            {"date_format": "%m/%d/%y %H:%M"},
            {"d": [datetime(2024, 1, 2, 3, 4)]},
        ),
        ("a,b\n1,2.5\n", {"schema": {"a": "string"}}, {"a": ["1"], "b": [2.5]}),
        (
            "a,b\n1,0.1\n",
            {"schema": {"b": pa.decimal128(3, 2)}, "columns": "b"},
            {"b": [Decimal("0.1")]},
        ),
        ("a,b\n", {}, {"a": [], "b": []}),
        ("", {"schema": pa.schema({"a": pa.int8()})}, {"a": []}),
    ],
)
def test_options_and_odd_headers(ctx, saved, text, options, wanted):
    assert read_all(ctx, open_csv(saved(text), **options)).to_pydict() == wanted


@pytest.mark.parametrize(
    ("early", "late", "wanted"),
    [
        ("1", "2.5", [1.0, 2.5]),
        ("", "-7", [None, -7]),
        ("NA", "true", [None, True]),
        ("NA", "DE", ["NA", "DE"]),
        ("12", "05", ["12", "05"]),
        ("12", str(2**64 + 1), [Decimal(12), Decimal(2**64 + 1)]),
        ("12", "9" * 40, ["12", "9" * 40]),
        ("1", "true", ["1", "true"]),
        ("12:30", "01:02:03.5", [time(12, 30), time(1, 2, 3, 500_000)]),
        ("2024-01-02", "2024-01-02 03:04", [datetime(2024, 1, 2), datetime(2024, 1, 2, 3, 4)]),
        ("", "2024-01-02T03:00:00+02:00", [None, datetime(2024, 1, 2, 1, tzinfo=UTC)]),
    ],
)
def test_a_type_that_shows_late(ctx, saved, early, late, wanted):
    warnings.filterwarnings("ignore", ".*most values are numbers")
    for copies in (1, 30_000):
        path = saved("row,v\n" + f"1,{early}\n" * copies + f"2,{late}\n")
        found = read_all(ctx, open_csv(path))["v"][-2:].to_pylist()
        assert found == wanted and list(map(type, found)) == list(map(type, wanted))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a,b\nx,01/02/2024\n", "'01/02/2024' looks like a date; give its order with date_format="),
        ('a,b\nx,"1,234"\n', "'1,234' looks like a number; say which mark"),
        ("a;b\nx;1,234\n", "'1,234' looks like a number"),
        ("a;b\n0,5;1.234\n", "'1.234' looks like a number"),
        ("a,b\n" + "x,1\n" * 5 + "x,#DIV/0!\n", "most values are numbers, unlike '#DIV/0!'"),
        ("a,b\nname,kg\nx,1\ny,2\n", "line 2 looks like a header or units"),
    ],
)
def test_what_is_ambiguous_stays_text_with_a_warning(saved, text, words):
    with pytest.warns(UserWarning, match=words):
        assert open_csv(saved(text)).schema.field("b").type == pa.string()


def test_a_row_that_ends_in_a_separator(ctx, public_data):
    found = read_all(ctx, open_csv(public_data / "ordinary/trailing_comma.csv.gz"))
    assert found.to_pydict() == {"a": [1, 2, 3], "b": ["a", "b", "c"], "c": [1.0, 2.0, 3.0]}


def test_the_empty_rows_with_which_a_spreadsheet_ends(ctx, saved, short_splits):
    path = saved(CLEAN + ",,\n" * 30)
    with pytest.raises(ValueError, match=r"this row has no values.*keep_empty_rows=False"):
        open_csv(path)
    assert read_all(ctx, open_csv(path, keep_empty_rows=False)).to_pydict() == WANTED


@pytest.mark.parametrize("last", [7, None])
@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
def test_rows_of_nulls_that_polars_wrote_do_not_vanish(ctx, saved, short_splits, columns, last):
    values = [*range(10), *[None] * 40, last]
    path = saved(pl.DataFrame(dict.fromkeys(columns, values)).write_csv())
    with pytest.raises(ValueError, match=r"line 12: this row has no values"):
        open_csv(path)
    assert read_all(ctx, open_csv(path, keep_empty_rows=True))["a"].to_pylist() == values


ROWS = "a,b\n" + '1,"x\ny"\n' * 50


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (ROWS + "1,2,3\n", {}, "line 102: '1,2,3' has 3 fields, but the table has 2"),
        (ROWS + '2,"open\n3,z\n', {}, "line 102: the quote that opens field 2 is never closed"),
        (ROWS + '2,"open\n3,"z\n', {}, "line 102: the quote that opens field 2 closes before"),
        (ROWS + "\nz,z\n", {"schema": {"a": "int8"}}, "line 103: 'z' in column 'a' is not of type"),
        (ROWS + ROWS, {}, "line 102: this row repeats the header"),
        (ROWS.encode() + b"1,Zo\xeb\n", {}, "line 102: byte 0xEB is not UTF-8; save it as UTF-8"),
        (CLEAN.encode("utf-16"), {}, 'line 1: byte 0xFF is not UTF-8.*encoding=.*"utf-16"'),
        (ROWS.encode("utf-16-be"), {}, 'line 1: this line has a NUL.*encoding=.*"utf-16"'),
        (CLEAN.encode(), {"encoding": "ascii"}, "is not in ascii"),
        ("1,Ada\n2,Bob\n", {}, "line 1: '1,Ada' looks like data, not names"),
        ("1,2\n", {}, "looks like data"),
        ("Staff\nfirst,last\nAda,Byron\n", {}, "line 1: 'Staff' may be a title.*skip_lines=1"),
        ("name\nDoe, Jo\nRoe, Al\n", {}, "line 1: 'name' may be a title"),
        ("# k,v\nx,y\nu,w\n", {}, "line 1: '# k,v' may be a title or a comment"),
        ("a,b\n1,2\n\nx,y,z\n1,2,3\n4,5,6\n", {}, "line 1: 'a,b' may be a title"),
        ("x\n\na,1\nb,2\n", {"header": False}, "line 1: 'x' may be a title"),
        ("name,age\nBo,old,x\nAl,3,y\nCy,4,z\n", {}, "line 2: 'Bo,old,x' has 3 fields"),
        ("1,5;2,5\n3,5;4,5\n", {"header": False}, "both ',' and ';' split the rows evenly"),
        ("a\n" + "x\n" * 5 + "Hello,\n", {}, "line 7: 'Hello,' has 2 fields"),
        ("a,b\n" + "x,y\n" * 50 + "a,b\n", {}, "line 52: this row repeats the header"),
        ("order,n\n#122,1\n#123\n", {}, "line 3: '#123' has 1 field"),
        pytest.param('"' + "x,y;|\t" * 30_000 + '"\n', {}, "line 1: .* is too long", id="long"),
        (CLEAN, {"date_format": "%H %Z"}, "strptime drops the zone"),
        ("a,b\nx,y,z\nu,v,w\n", {}, "line 2: 'x,y,z' has 3 fields"),
        ("a,b\n1,\n", {"schema": pa.schema([("b", pa.int8(), False)])}, "line 2: .* not nullable"),
        ("d\n31/02/2024\n", {"schema": {"d": "date32"}, "date_format": "%d/%m/%Y"}, "line 2"),
        ("\n", {}, "is empty, so its columns are unknown"),
        (CLEAN, {"separator": "::"}, "one ASCII character"),
        (CLEAN, {"header": ["a"]}, "3 fields, but header= has 1 names"),
    ],
)
def test_errors_name_their_line_and_cause(ctx, saved, short_splits, text, options, words):
    with pytest.raises(ValueError, match=words):
        read_all(ctx, open_csv(saved(text), **options))


def test_unknown_columns_and_types_fail_at_opening(saved):
    for options in ({"columns": ["user"]}, {"schema": {"user": pa.int8()}}):
        with pytest.raises(KeyError, match=r"no column 'user' in a\.csv; it has id, name, price"):
            open_csv(saved(CLEAN), **options)
    with pytest.raises(TypeError, match="'id' cannot be read from CSV as list"):
        open_csv(saved(CLEAN), schema={"id": pa.list_(pa.string())})


cells = st.lists(st.sampled_from(["x", ",", '"', "\n", "\r\n", "1,x\n", "#", "é"]), max_size=6)


@settings(max_examples=60)
@given(
    st.lists(cells.map("".join), max_size=40), st.sampled_from(["\n", "\r\n"]), st.integers(1, 4)
)
def test_quoted_line_ends_never_split_a_row(ctx, saved, short_splits, texts, ending, size):
    rows = [(number, text + "x") for number, text in enumerate(texts)]
    csv.writer(text := io.StringIO(), lineterminator=ending).writerows([("n", "text"), *rows])
    found = read_in_shares(ctx, open_csv(saved(text.getvalue())), size)
    assert [tuple(row.values()) for row in found.to_pylist()] == rows


def test_a_large_file_is_shared_evenly_and_read_within_a_small_allowance(tight, saved):
    notes = ["two\r\nlines"] * 150_000
    notes[70_000] = "long\n" * 100_000
    source = open_csv(saved("n,note\n" + "".join(f'{i},"{s}"\n' for i, s in enumerate(notes))))
    shares = [read_all(tight, source, rank, 3, 256 << 10) for rank in range(3)]
    assert pa.concat_tables(shares).to_pydict() == {"n": list(range(150_000)), "note": notes}
    assert min(map(len, shares)) > 20_000


def test_files_may_differ_in_order_and_dialect_but_not_in_format(ctx, saved, tmp_path):
    for year, text in [(2023, "a,b\n1,x\n"), (2024, ""), (2025, "b;a\ny;2.5\n")]:
        (tmp_path / f"year={year}").mkdir()
        saved(text, f"year={year}/data.csv")
    wanted = {"a": [1.0, 2.5], "b": ["x", "y"], "year": [2023, 2025]}
    assert read_all(ctx, open_csv(tmp_path)).to_pydict() == wanted
    assert read_all(ctx, open_csv(tmp_path, ["year"])).to_pydict() == {"year": [2023, 2025]}
    saved("{}", "a.json")
    with pytest.raises(ValueError, match=r"a\.json is JSON Lines but .* is CSV"):
        open_any(tmp_path)


def test_ranks_share_the_first_pass_and_its_errors(session, saved, tmp_path):
    def job(ctx, paths):
        errors = []
        for path in [*paths[1:], paths[min(ctx.rank, 1)]]:
            try:
                open_csv(path, ctx=ctx)
            except (ValueError, FileNotFoundError) as error:
                errors.append(str(error))
        source = open_csv(paths[0], ctx=ctx)
        values = [v for _, t in source.read(ctx, 1 << 20) for v in t["a"].to_arrow().to_pylist()]
        return errors, sm.all_gather(values)

    text = "a,b\n" + "".join(f'{i},"x\n1,y"\n' for i in range(30_000)) + "0.5,z\n"
    paths = [saved(text), saved(text + "1\n", "ragged.csv"), tmp_path / "none"]
    results = session.run(job, paths)
    errors, shares = results[0]
    assert results == [results[0]] * len(results) and all(shares)
    assert [value for share in shares for value in share] == [*range(30_000), 0.5]
    assert "line 60,003" in errors[0] and "there is no file" in errors[1]
    assert len(results) == 1 or "all ranks must give the same" in errors[2]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_file_of_no_known_suffix_is_read_in_the_encoding_given(ctx, tmp_path, encoding):
    (path := tmp_path / "export.txt").write_bytes("k,name\n1,café\n".encode(encoding))
    source = open_any(path, [f"encoding={encoding}"])
    assert read_all(ctx, source).to_pydict() == {"k": [1], "name": ["café"]}


@pytest.mark.parametrize("header", [None, False, ["k", "name"]])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_no_byte_order_mark_is_refused(tmp_path, encoding, header):
    (path := tmp_path / "a.csv").write_bytes("1,a\n2,b\n".encode(encoding))
    with pytest.raises(ValueError, match="encoding="):
        sm.read_csv(path, header=header)
