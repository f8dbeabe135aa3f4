from datetime import datetime
from itertools import chain

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.io.commit.disk import DiskStagingFolder
from spanmem.io.opening import open_parquet
from spanmem.io.parquet.writer import files as parquet_writer
from tests import oracle, samples
from tests.io.sources import read_all, tables_of


def read(ctx, source, rank=0, size=1, **options):
    return read_all(ctx, open_parquet(source, **options), rank, size)


def write(ctx, path, tables):
    files = [(path.name, lambda _: tables)]
    parquet_writer.write_files(
        ctx,
        DiskStagingFolder(path.parent),
        tables[0].schema,
        files,
        parquet_writer.WriteOptions(48 << 20),
    )


def test_public_files_are_read_and_written_as_pyarrow_does(ctx, public_data, tmp_path):
    for path in sorted((public_data / "parquet-testing").glob("*.parquet")):
        wanted, found = pq.read_table(path), read(ctx, path)
        assert found.schema == wanted.schema, path
        assert oracle.rows_of(found) == oracle.rows_of(wanted), path
        write(ctx, tmp_path / path.name, [sm.Table.from_arrow(found)])
        assert oracle.rows_of(pq.read_table(tmp_path / path.name)) == oracle.rows_of(wanted), path


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3, 40])
def test_shares_make_up_the_input_in_order(tight, tmp_path, size):
    parts = [samples.numbers(i, rows) for i, rows in enumerate([300_000, 0, 7, 90_000])]
    for name, part in zip([1, 2, 10, 11], parts, strict=True):
        pq.write_table(part, tmp_path / f"part.{name}.parquet", row_group_size=20_000 * name)
    shares = [read(tight, tmp_path, rank, size) for rank in range(size)]
    assert pa.concat_tables(shares).equals(pa.concat_tables(parts))


def test_a_file_that_swells_when_decoded_is_read_in_small_batches(tight, tmp_path):
    pq.write_table(pa.table({"s": ["x" * 5000] * 20_000}), tmp_path / "a.parquet")
    sizes = [table.nbytes for table in tables_of(tight, open_parquet(tmp_path))]
    assert sum(sizes) > 100e6 and max(sizes) < 2 << 20


def test_nested_dictionaries_in_many_row_groups(ctx, tmp_path):
    data = pa.table(
        {"d": pa.array([["a"], ["b"], ["c"]], pa.list_(pa.dictionary(pa.int32(), pa.string())))}
    )
    pq.write_table(data, tmp_path / "a.parquet", row_group_size=1)
    assert read(ctx, tmp_path).to_pylist() == data.to_pylist()


def test_hive_folders_become_columns(ctx, tmp_path):
    data = pa.table({"v": [1, 2, 3], "year": [2024, 2025, None], "place": ["a b/c", "7", "é"]})
    root = tmp_path / "not=this"
    pq.write_to_dataset(data, root, partition_cols=["year", "place"])
    (root / "_SUCCESS").touch()
    (root / ".hidden").mkdir()
    (root / ".hidden" / "junk.parquet").touch()
    wanted = ds.dataset(root, partitioning="hive").to_table().select(data.column_names).sort_by("v")
    for source in (root, root / "*", root / "**" / "*.parquet"):
        assert read(ctx, source).sort_by("v").equals(wanted)
    assert read(ctx, root / "year=2025").to_pylist() == [{"v": 2, "place": 7}]


def test_damage_inside_a_file_names_it(ctx, tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(samples.numbers(0, 50_000), path, write_page_checksum=True)
    with path.open("r+b") as file:
        file.seek(200_000)
        file.write(b"rot")
    with pytest.raises(sm.DamagedData, match=f"{path} is cut off, damaged"):
        read(ctx, path)


@pytest.mark.parametrize("type", [pa.string(), pa.large_binary(), pa.string_view()], ids=str)
def test_long_values_that_begin_late_are_read_in_small_batches(tight, tmp_path, type):
    values = [None] * 50_000 + ["x" * 75_000, "short"] * 1000
    data = pa.table({"s": pa.array(values, pa.string()).cast(type), "row": range(len(values))})
    pq.write_table(data, tmp_path / "a.parquet")
    tables = [table.to_arrow() for table in tables_of(tight, open_parquet(tmp_path))]
    assert pa.concat_tables(tables).equals(data)
    assert max(table.nbytes for table in tables) < 2 << 20


@pytest.mark.parametrize(("year", "unit"), [(2026, "ns"), (9999, "us"), (1500, "us")])
@pytest.mark.parametrize("nested", [False, True])
def test_spark_timestamps_keep_their_dates(ctx, tmp_path, year, unit, nested):
    for name, date in [("a", datetime(2000, 1, 1)), ("b", datetime(year, 12, 31))]:
        column = [{"times": [date, None]}] if nested else [date]
        path = tmp_path / f"{name}.parquet"
        pq.write_table(pa.table({"t": column}), path, use_deprecated_int96_timestamps=True)
    found = read(ctx, tmp_path)
    assert found["t"][1:].to_pylist() == column and f"timestamp[{unit}]" in str(found["t"].type)


def written(ctx, path, columns):
    write(ctx, path, [sm.Table.from_arrow({"d": column}) for column in columns])
    return pq.read_table(path)["d"]


def test_categories_that_together_outnumber_their_codes_can_be_read_back(ctx, tmp_path):
    words = [[f"{part}-{i}" for i in range(100)] for part in range(3)]
    columns = [pa.array(some, pa.dictionary(pa.int8(), pa.string())) for some in words]
    assert written(ctx, tmp_path / "a.parquet", columns).to_pylist() == [*chain(*words)]


def test_a_large_dictionary_is_not_stored_whole_for_a_few_rows(ctx, tmp_path):
    words = pa.array([f"word {i}" for i in range(100_000)])
    column = pa.DictionaryArray.from_arrays(pa.array([7, None, 99_999, 7], pa.int32()), words)
    assert written(ctx, tmp_path / "a.parquet", [column]).to_pylist() == column.to_pylist()
    assert (tmp_path / "a.parquet").stat().st_size < 2000
