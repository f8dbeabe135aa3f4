"""``spanmem sql``."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from pyarrow import feather

from spanmem.cli import sql

pl = pytest.importorskip("polars")
TABLES = ["--table", "orders=orders", "--table", "users=users.csv", "--table", "tags=tags.arrow"]
TOTALS = (
    "select name, zip, tag, sum(price) as total from orders join users using (user) "
    "join tags using (name) group by name, zip, tag order by total"
)


@pytest.fixture
def ask(tmp_path, monkeypatch, device):
    """Run the command in a folder of files that Polars' own readers would misread."""
    monkeypatch.chdir(tmp_path)
    for zip, users in [("02134", [1, 1]), ("94110", [2, 3, 3])]:
        os.makedirs(f"orders/zip={zip}")
        rows = {"user": users, "price": [1.5] * len(users), "at": pa.array(users, pa.time32("s"))}
        pq.write_table(pa.table(rows), f"orders/zip={zip}/part.parquet")
    (tmp_path / "users.csv").write_text("user;name\n1;Al\n2;Bo\n")
    feather.write_feather(pa.table({"name": ["Al", "Bo"], "tag": ["a", "b"]}), "tags.arrow")
    options = ["--device", device, "--device-memory", "256MiB", "--ranks", "1"]
    return lambda *words: CliRunner().invoke(sql.command, [*words, *TABLES, *options])


def cells(output):
    rows = [line.strip("│|").replace("┆", "|").split("|") for line in output.splitlines()]
    return [[cell.strip() for cell in row] for row in rows if len(row) > 1]


def test_a_table_is_printed(ask):
    done = ask(TOTALS, "--explain", "--no-fallback", "--csv", "separator=;")
    assert cells(done.stdout)[-2:] == [["Bo", "94110", "b", "1.5"], ["Al", "02134", "a", "3"]]
    assert "\n2 rows in " in done.stdout and "join on" in done.stdout


def test_only_the_first_rows_are_printed(ask):
    done = ask("select * from orders", "--rows", "1")
    assert cells(done.stdout)[-1] == ["1", "1.5", "00:00:01", "02134"]
    assert "5 rows in " in done.stdout and "of which 1 are shown" in done.stdout


@pytest.mark.parametrize("name", ["out.parquet", "out.csv"])
def test_a_file_is_written_and_replaced_only_when_asked(ask, tmp_path, name):
    read = pl.read_csv if name.endswith("csv") else pl.read_parquet
    (tmp_path / "query.sql").write_text(TOTALS + ";\n", encoding="utf-8-sig")
    assert ask("-f", "query.sql", "-o", name).exit_code == 0
    assert isinstance(ask("select 1 as total", "-o", name).exception, FileExistsError)
    assert read(name)["total"].to_list() == [1.5, 3]
    ask("select 1 as total", "-o", name, "--overwrite")
    assert read(name)["total"].to_list() == [1]


def test_a_query_that_only_polars_can_run(ask):
    query = "select zip, median(orders.user) as middle from orders group by zip order by zip"
    done = ask(query, "--explain")
    assert cells(done.stdout)[-2:] == [["02134", "1"], ["94110", "3"]]
    assert done.stderr.count("spanmem: warning: spanmem cannot run the aggregate median") == 1
    refusal = str(ask(query, "--no-fallback").exception)
    assert "median; without --no-fallback" in refusal


def test_ordered_categories_keep_their_order(ask):
    os.mkdir("sizes")
    for name, categories in [("a", ["small", "medium"]), ("b", ["medium", "large", "huge"])]:
        sizes = pa.DictionaryArray.from_arrays([1, 0, None], categories, ordered=True)
        pq.write_table(pa.table({"size": sizes}), f"sizes/{name}.parquet")
    query = "select size from sizes where size > 'small' and size < 'huge' order by size"
    done = ask(query, "--table", "sizes=sizes", "--no-fallback")
    assert cells_of_one_column(done.stdout)[3:] == ["medium", "medium", "large"]


def cells_of_one_column(output):
    return [line.strip("│| ") for line in output.splitlines() if line.startswith(("│", "| "))]


def test_a_column_of_json_is_text(ask):
    pq.write_table(pa.table({"note": pa.array(["[1]"], pa.json_())}), "notes.parquet")
    done = ask("select note || '!' as note from notes", "--table", "notes=notes.parquet")
    assert cells_of_one_column(done.stdout)[-1] == "[1]!"


def test_a_column_that_polars_cannot_hold_is_named(ask):
    at = pa.array([0], pa.timestamp("ms", "+05:30"))
    pq.write_table(pa.table({"at": at}), "times.parquet")
    done = ask("select * from times", "--table", "times=times.parquet")
    assert "the column 'at' of times.parquet" in str(done.exception)


def test_options_for_csv_need_such_a_table(ask):
    words = ["select 1", "--table", "tags=tags.arrow", "--csv", "separator=;"]
    assert "there is none" in CliRunner().invoke(sql.command, words).stderr


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "give a QUERY"),
        (["select 1", "--table", "orders.parquet"], "NAME=PATH"),
        (["select 1", "--table", "orders=other"], "given twice"),
        (["select 1", "-o", "out.xlsx"], "cannot write a .xlsx file"),
        (["select 1", "--table", "more=absent"], "no file or folder 'absent'"),
        (["selec 1"], "selec"),
        (["/* old */ -- rows\n Delete from orders"], "DELETE would change no file"),
        (["create table totals as select 1"], "write them with -o"),
        (["explain select 1"], "give --explain"),
        (["select 1", "-o", "-"], "takes the name of a file"),
        (["select absent from orders"], "absent"),
    ],
)
def test_mistakes_are_named(ask, words, complaint):
    done = ask(*words)
    assert isinstance(done.exception, SystemExit | ValueError | OSError)
    assert complaint in done.stderr + str(done.exception)


@pytest.mark.slow
def test_a_terminal_sees_the_ranks_progress(ask, device):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "spanmem", "sql", TOTALS, *TABLES, "--ranks", "2"]
    command += ["--device", device, "--device-memory", "256MiB"]
    terminal = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=terminal) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
        os.close(ours)
        assert b"2 rows in " in process.stdout.read()
    assert b"reading" in shown and b"%" in shown
