"""Scans follow Polars' rules, or are refused."""

import datetime
import gzip
import os
import random
import subprocess
import sys
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars import col
from polars.testing import assert_frame_equal

import spanmem as sm
from tests.io.conftest import s3  # noqa: F401
from tests.plans import cramped
from tests.polars.random_plans import VALUES


def assert_as_polars(lf, engine):
    assert_frame_equal(lf.collect(engine=engine), lf.collect())


def every_type(rows=50):
    choose = random.Random(0).choice
    columns = [
        pl.Series(f"c{number}", [choose([*values, None]) for _ in range(rows)], dtype)
        for number, (dtype, values) in enumerate(VALUES.items())
    ]
    return pl.DataFrame(columns).with_columns(
        items=pl.concat_list("c0", "c0"), record=pl.struct("c1", "c7"), bytes=col("c7").cast(bytes)
    )


def test_parquet_of_every_type(engine, tmp_path):
    every_type().write_parquet(tmp_path / "a [1].parquet", row_group_size=7)
    lf = pl.scan_parquet(tmp_path / "a [1].parquet", glob=False)
    assert_as_polars(lf, engine)
    assert_as_polars(lf.sort("c13", "c12", maintain_order=True), engine)
    assert_as_polars(lf.execute(engine=engine).lazy(), engine)
    assert_frame_equal(lf.execute(engine=engine).lazy().collect(), lf.collect())


def test_parquet_with_types_that_polars_lacks(local, tmp_path):
    day = datetime.datetime(2020, 1, 2)
    columns = {
        "text": pa.array(["a", None]),
        "seconds": pa.array([day, None], pa.timestamp("s")),
        "time": pa.array([1, 2], pa.time32("ms")),
        "coded": pa.array(["a", "b"], pa.dictionary(pa.int8(), pa.string())),
        "list": pa.array([["a"], None]),
        "money": pa.array([Decimal("1.5"), None], pa.decimal128(4, 1)),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert_as_polars(pl.scan_parquet(tmp_path / "a.parquet"), local)


@pytest.fixture
def hive(tmp_path):
    for day, zip in [("2024-01-02", "02134"), ("2024-01-03", "__HIVE_DEFAULT_PARTITION__")]:
        folder = tmp_path / f"day={day}" / f"zip={zip}"
        folder.mkdir(parents=True)
        for name in ("10", "2"):  # Polars sorts names as text.
            rows = pl.DataFrame({"n": range(int(name)), "s": name})
            rows.write_parquet(folder / f"{name}.parquet", row_group_size=3)
    return tmp_path


def test_hive_folders_row_numbers_and_slices(engine, hive):
    lf = pl.scan_parquet(hive, row_index_name="i", row_index_offset=5, include_file_paths="path")
    plain = pl.scan_parquet(hive)
    for query in [
        lf,
        lf.filter(col("n") > 3, col("day") > datetime.date(2024, 1, 2)),
        lf.slice(9, 6).filter(col("n") < 9),
        lf.tail(4).select("i"),
        plain.filter(col("zip").is_null()).select("day"),
        plain.filter(col("zip") == 1),
        plain.select(pl.len()),
        pl.scan_parquet(hive, hive_partitioning=False, n_rows=11),
    ]:
        assert_as_polars(query, engine)


def test_a_hive_column_that_is_also_stored(local, tmp_path):
    pl.DataFrame({"k": [1, 2, 1], "v": [4, 5, 6]}).write_parquet(tmp_path, partition_by="k")
    assert_as_polars(pl.scan_parquet(tmp_path).filter(col("k") < col("v")), local)


def test_files_whose_columns_differ(local, tmp_path):
    frames = {"ab": {"a": [1], "b": ["x"]}, "ba": {"b": ["y"], "a": [2]}, "a": {"a": [3]}}
    frames["narrow"] = {"a": pl.Series([4], dtype=pl.Int8), "b": ["z"]}
    for name, columns in frames.items():
        pl.DataFrame(columns).write_parquet(tmp_path / name)

    def scan(*names, **options):
        return pl.scan_parquet([tmp_path / name for name in names], **options)

    assert_as_polars(scan("ab", "ba"), local)
    assert_as_polars(scan("ab", "a", missing_columns="insert"), local)
    assert_as_polars(scan("a", "ab", extra_columns="ignore"), local)
    for names in [("ab", "a"), ("a", "ab"), ("ab", "narrow")]:
        with pytest.raises(pl.exceptions.PolarsError):
            scan(*names).collect()
        with pytest.raises(sm.Unsupported, match=f"{tmp_path}/{names[1]}"):
            scan(*names).collect(engine=local)


def test_a_scan_of_ipc_is_refused(local, tmp_path):
    pl.DataFrame({"a": [1]}).write_ipc(tmp_path / "a.arrow")
    with pytest.raises(sm.Unsupported, match="ipc scan"):
        pl.scan_ipc(tmp_path / "a.arrow").collect(engine=local)


def many_lines(make_line, count=6000):
    return "".join(make_line(number) for number in range(count))


QUOTED = "n,s,x\n" + many_lines(lambda n: f'{n},"line\n""{n}"", end\n",{n / 4}\n')
CSV_CASES = {
    "quoted line ends": (QUOTED, {}),
    "no last line end": (QUOTED.rstrip("\n"), {}),
    "a mark and CRLF": ("\ufeffn,s\r\n" + many_lines(lambda n: f"{n},\ufeffx^ {n}\r\n"), {}),
    "empty lines": ("\n\nn,s\n" + many_lines(lambda n: f"{n},some text\n\n\n"), {}),
    "comments": (
        '# a " mark\nn,s\n' + many_lines(lambda n: f'{n},"a\n# b"\n# it is 5" wide\n'),
        {"comment_prefix": "#"},
    ),
    "skipped lines": ('a 5" title\n\n' + QUOTED, {"skip_lines": 2, "skip_rows_after_header": 900}),
    "skipped rows": ('"a\ntitle"\n' + QUOTED, {"skip_rows": 1, "new_columns": ["a", "b", "c"]}),
    "no header": (
        many_lines(lambda n: f"{n};{n},5;NA;'a;b';2024-01-02|"),
        {"has_header": False, "separator": ";", "decimal_comma": True, "null_values": "NA"}
        | {"quote_char": "'", "eol_char": "|", "try_parse_dates": True},
    ),
    "a schema in another order": (
        "n,s,e\n" + many_lines(lambda n: f"{n}.5,,{'ab'[n % 2]}\n", 20_000),
        {"schema": {"e": pl.Enum(["b", "a"]), "s": pl.String, "n": pl.Decimal(9, 1)}}
        | {"empty_string_is_null": False},
    ),
    "renamed": (QUOTED, {"with_column_names": lambda names: names[::-1]}),
    "lenient": (
        "a,a,b\n" + many_lines(lambda n: f"{n},{n},{n}\n" if n < 200 else f"x,{n},-,extra\n"),
        {"ignore_errors": True, "truncate_ragged_lines": True, "null_values": {"b": "7"}},
    ),
    "only a header": ("n,s\n", {}),
}


def queries_of(lf):
    last = lf.collect_schema().names()[-1]
    return [lf, lf.select(last), lf.select(pl.len()), lf.with_row_index().slice(3000, 4)]


def in_small_blocks(ctx, scan, paths, options):
    with cramped(ctx, 64 << 10), sm.polars.Engine(fallback=False) as engine:
        return [lf.collect(engine=engine) for lf in queries_of(scan(paths, **options))]


def check_text(session, scan, paths, options):
    found = session.run(in_small_blocks, scan, paths, options)[-1]
    for frame, lf in zip(found, queries_of(scan(paths, **options)), strict=True):
        assert_frame_equal(frame, lf.collect())


@pytest.mark.parametrize("case", CSV_CASES)
def test_csv(sessions, device, tmp_path, case):
    text, options = CSV_CASES[case]
    (tmp_path / "a.csv").write_bytes(text.encode())
    check_text(sessions(device, 3), pl.scan_csv, tmp_path / "a.csv", options)


def test_several_csv_files_of_which_one_is_compressed(sessions, device, tmp_path):
    (tmp_path / "1.csv").write_text(QUOTED)
    (tmp_path / "2.csv").write_bytes(gzip.compress(QUOTED.encode()))
    (tmp_path / "3.csv").write_text("n,s,x\n1,a,2\n")
    check_text(sessions(device, 3), pl.scan_csv, tmp_path / "*.csv", {"include_file_paths": "p"})


def test_json_lines(sessions, device, tmp_path):
    lines = many_lines(lambda n: f'{{"n": {n}, "r": {{"l": [{n}, null]}}, "s": "\\n{n}"}}\n\n')
    (tmp_path / "a.jsonl").write_text(lines + '{"late": 1, "n": null}')
    check_text(sessions(device, 3), pl.scan_ndjson, tmp_path / "a.jsonl", {})


def test_a_bad_value_raises_polars_error_unless_it_is_never_read(engine, tmp_path):
    (tmp_path / "a.csv").write_text("n,m\n" + "1,2\n" * 300_000 + "oops,2\n")
    lf = pl.scan_csv(tmp_path / "a.csv")
    with pytest.raises(pl.exceptions.ComputeError, match="could not parse `oops`") as caught:
        lf.collect(engine=engine)
    assert type(caught.value) is pl.exceptions.ComputeError
    assert "a.csv" in caught.value.__notes__[0]
    assert_as_polars(lf.head(), engine)
    assert_as_polars(lf.select(col("m").sum()), engine)


def test_csv_files_with_other_headers_are_refused(local, tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n")
    (tmp_path / "2.csv").write_text("b,a\n1,2\n")
    with pytest.raises((sm.Unsupported, pl.exceptions.ComputeError), match=r"2\.csv|names differ"):
        pl.scan_csv(tmp_path / "*.csv").collect(engine=local)


def test_names_that_look_like_patterns(local, tmp_path):
    (tmp_path / "a.csv").write_text("^a.*$,*,,ab\n1,2,3,4\n")
    frame = pl.read_csv(tmp_path / "a.csv")
    frame.write_parquet(tmp_path / "a.parquet")
    for lf in [pl.scan_csv(tmp_path / "a.csv"), pl.scan_parquet(tmp_path / "a.parquet")]:
        assert lf.collect(engine=local).equals(frame)
    assert frame.lazy().execute(engine=local).lazy().collect(engine=local).equals(frame)


ON_S3 = """
import polars as pl, pytest, spanmem as sm

engine = sm.polars.Engine(fallback=False, device="cpu")
frame = pl.DataFrame({"a": [1, 2]})
frame.lazy().sink_parquet("s3://bucket/t/k=1/a b?.parquet", engine=engine)
frame.lazy().sink_csv("s3://bucket/a.csv", engine=engine)
assert pl.scan_parquet("s3://bucket/t/").collect(engine=engine).rows() == [(1, 1), (2, 1)]
assert pl.scan_csv("s3://bucket/a.csv").collect(engine=engine).equals(frame)
with pytest.raises(sm.Unsupported, match="storage_options"):
    pl.scan_csv("s3://bucket/a.csv", storage_options={"region": "us-east-1"}).collect(engine=engine)
"""


@pytest.mark.slow
def test_on_s3(s3):  # noqa: F811
    """This takes a new process, since the AWS libraries read their environment once."""
    aws = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3.port}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "unsaid",
    }
    subprocess.run([sys.executable, "-c", ON_S3], env=os.environ | aws, check=True)


def test_a_path_that_leaves_a_linked_folder(local, tmp_path):
    (tmp_path / "far" / "inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far" / "inner")
    pl.DataFrame({"place": ["far"]}).write_parquet(tmp_path / "far" / "rows")
    pl.DataFrame({"place": ["own"]}).write_parquet(tmp_path / "rows")
    assert pl.scan_parquet(tmp_path / "link/../rows").collect(engine=local).item() == "far"
