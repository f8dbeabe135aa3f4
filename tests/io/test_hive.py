from datetime import date

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.io.parquet.reader import planning

field = pc.field


def write(root, *folders):
    """Write a file in each folder, with the folder's number as its one row."""
    paths = [root / folder / "a.parquet" for folder in folders]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        pq.write_table(pa.table({"v": [number]}), path)
    return paths


def read(ctx, path, **options):
    return sm.read_parquet(path, ctx=ctx, **options).collect().to_pydict()


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["02134", "94110"], ["02134", "94110"]),
        (["-3", "0", "__HIVE_DEFAULT_PARTITION__"], [-3, 0, None]),
        (["-0"], ["-0"]),
        (["0x10"], ["0x10"]),
        (["1.50", "2"], ["1.50", "2"]),
        (["a%2Fb", "50%E9", "50%E8"], ["a/b", "50%E9", "50%E8"]),
    ],
)
def test_values_keep_their_text_unless_a_number_prints_back_the_same(ctx, tmp_path, texts, values):
    assert read(ctx, write(tmp_path, *(f"k={text}" for text in texts)))["k"] == values


def test_the_columns_are_there_however_the_files_are_named(ctx, tmp_path):
    root = tmp_path / "run=7" / "table"
    paths = write(root, "year=2024/month=1", "year=2024/month=2", "year=2025/month=1")
    whole = {"v": [0, 1, 2], "year": [2024, 2024, 2025], "month": [1, 2, 1]}
    for path in (root, paths, root / "*/*/*.parquet", [root / "year=2024", root / "year=2025"]):
        assert read(ctx, path) == whole
    for path in (paths[0], paths[:1], [paths[0].parent], paths[0].parent / "*.parquet"):
        assert read(ctx, path) == {"v": [0], "year": [2024], "month": [1]}
    assert read(ctx, paths[0].parent) == {"v": [0]}


def test_the_working_directory_is_no_column(ctx, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, "rate=3")[0].parent)
    assert read(ctx, "a.parquet") == {"v": [0]}


def test_text_files_in_a_list_have_the_columns_too(ctx, tmp_path):
    (tmp_path / "zip=02134").mkdir()
    path = tmp_path / "zip=02134" / "a.csv"
    path.write_text("v,w\n1,2\n")
    assert sm.read_csv([path], ctx=ctx).collect().to_pylist() == [{"v": 1, "w": 2, "zip": "02134"}]


@pytest.mark.parametrize(
    "filter",
    [field("month") == 1, field("month").isin([1]), ~field("month").isin([1.0]), field("n") > "1"],
    ids=str,
)
def test_a_number_against_text_is_refused(ctx, tmp_path, filter):
    write(tmp_path, "month=01/n=1", "month=02/n=2")
    with pytest.raises(TypeError, match=r"cannot be compared with.*schema="):
        read(ctx, tmp_path, filter=filter)


def test_a_schema_gives_folders_their_types(ctx, tmp_path):
    write(tmp_path, "month=01/day=2024-01-31/n=1", "month=02/day=2024-02-01/n=2")
    schema = {"month": pa.int8(), "day": pa.date32(), "n": pa.string()}
    filter = (field("month") == 1) & (field("day") < date(2025, 1, 1))
    wanted = {"v": [0], "month": [1], "day": [date(2024, 1, 31)], "n": ["1"]}
    assert read(ctx, tmp_path, filter=filter, schema=schema) == wanted
    with pytest.raises(ValueError, match=r"column 'day' .* cannot be read as int8"):
        read(ctx, tmp_path, schema={"day": pa.int8()})


def test_a_folder_fills_in_a_column_that_only_some_files_store(ctx, tmp_path):
    paths = write(tmp_path, "year=2024", "year=2025")
    pq.write_table(pa.table({"v": [0], "year": [2024]}), paths[0])
    assert read(ctx, tmp_path) == {"v": [0, 1], "year": [2024, 2025]}
    assert read(ctx, tmp_path, filter=field("year") == 2025)["v"] == [1]


def test_any_condition_on_folders_rules_them_out(ctx, tmp_path):
    paths = write(tmp_path, "city=Oslo", "city=Rome")
    paths[0].write_text("still being written")
    filter = pc.starts_with(field("city"), "R") & (field("v") >= 0)
    assert read(ctx, tmp_path, filter=filter) == {"v": [1], "city": ["Rome"]}
    with pytest.raises(sm.DamagedData, match="Oslo"):
        read(ctx, tmp_path, filter=field("v") >= 0)


def test_skipped_folders_are_opened_only_at_the_ends_or_for_a_column(ctx, tmp_path, monkeypatch):
    opened, read_footer = set(), planning.read_footer

    def counting(file, unit):
        opened.add(file.folders[0])
        return read_footer(file, unit)

    monkeypatch.setattr(planning, "read_footer", counting)
    paths = write(tmp_path, *(f"day={day:02}" for day in range(9)))
    pq.write_table(pa.table({"v": [3], "rare": ["x"]}), paths[3])
    pq.write_table(pa.table({"v": [8], "late": [1.5]}), paths[8])
    on_day_5 = (field("v") >= 0) & (field("day") == "05")
    assert read(ctx, tmp_path, filter=on_day_5) == {"v": [5], "late": [None], "day": ["05"]}
    assert read(ctx, tmp_path, filter=field("day") == 5, schema={"day": pa.int8()})["v"] == [5]
    assert opened == {"day=00", "day=05", "day=08"}
    assert read(ctx, tmp_path, columns=["rare"], filter=on_day_5) == {"rare": [None]}


def test_a_filter_does_not_hide_the_file_that_has_all_columns(ctx, tmp_path):
    paths = write(tmp_path, "day=0", "day=1", "day=2")
    pq.write_table(pa.table({"old": [0]}), paths[0])
    pq.write_table(pa.table({"old": [1], "new": [1], "rare": [1]}), paths[1])
    pq.write_table(pa.table({"new": [2]}), paths[2])
    wanted = {"old": [None], "new": [2], "rare": [None], "day": [2]}
    assert read(ctx, tmp_path, filter=field("day") == 2) == wanted
    pq.write_table(pa.table({"new": [0]}), paths[0])
    assert read(ctx, tmp_path, filter=(field("day") == 2) & field("rare").is_null()) == wanted
