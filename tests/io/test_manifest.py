"""The output folder's manifest: who can open it, and what it lets a reader trust."""

import json
import os
import shutil
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xxhash import xxh3_64_hexdigest

import spanmem as sm
from spanmem.io.listing.manifest import (
    JSON_NAME,
    PARQUET_NAME,
    Manifest,
    PartFile,
    PartitionKey,
)
from spanmem.io.listing.partitioning import Partitioning
from spanmem.io.opening import open_parquet
from spanmem.io.parquet.metadata.footer_bytes import footer_checksum, read_footer_bytes
from spanmem.io.parquet.writer.manifest_file import ManifestFile
from spanmem.io.parquet.writer.options import empty_file
from tests import samples
from tests.io import jobs
from tests.io.folders import contents, put
from tests.io.sources import read_all
from tests.stored.writing import SAMPLES

BY_K = Partitioning(("k",), 7)


def in_five_libraries(folder):
    duckdb, pandas, polars, dask = map(
        pytest.importorskip, ["duckdb", "pandas", "polars", "dask.dataframe"]
    )
    return {
        "pyarrow": pq.read_table(folder),
        "Polars": polars.read_parquet(folder).to_arrow(),
        "DuckDB": duckdb.sql("from read_parquet(?)", params=[str(folder)]).to_arrow_table(),
        "pandas": pa.table(pandas.read_parquet(folder, dtype_backend="pyarrow")),
        "Dask": pa.table(
            dask.read_parquet(folder, dtype_backend="pyarrow").compute().reset_index(drop=True)
        ),
    }


@pytest.mark.parametrize("rows", [0, 50, 300_000])
def test_five_libraries_open_the_folder_by_its_name(ctx, tmp_path, rows):
    types = [pa.int32(), pa.string(), pa.decimal128(12, 2), pa.date32()]
    some = samples.table(0, types, 50).replace_schema_metadata()
    table = pa.concat_tables([some[:0], *[some] * (rows // 50)]).combine_chunks()
    sm.from_arrow(table).write_parquet(tmp_path / "out")
    for library, found in in_five_libraries(tmp_path / "out").items():
        assert found.column_names == table.column_names, library
        assert found.cast(table.schema).equals(table), library


def test_dask_finds_partition_p_in_place_p(ctx, tmp_path):
    jobs.write_partitions(ctx, tmp_path / "out", BY_K)
    frame = pytest.importorskip("dask.dataframe").read_parquet(tmp_path / "out")
    assert frame.partitions[4].compute()["k"].tolist() == [4]


def test_a_manifest_in_the_first_hive_folder_describes_them_all(ctx, tmp_path):
    parts = []
    for year in (1, 2):
        path = tmp_path / f"year={year}" / "part-00000.parquet"
        path.parent.mkdir()
        pq.write_table(pa.table({"k": [year * 10]}), path)
        with pa.OSFile(str(path)) as file:
            name = os.path.relpath(path, tmp_path / "year=1")
            parts.append(PartFile(name, 1, file.size(), footer_checksum(read_footer_bytes(file))))
    stored = ManifestFile(Manifest(1, [], 2, 2, parts), jobs.SCHEMA)
    (tmp_path / "year=1" / PARQUET_NAME).write_bytes(stored.to_bytes())
    wanted = {"k": [10, 20], "year": [1, 2]}
    for library, found in in_five_libraries(tmp_path).items():
        assert found.to_pydict() == wanted, library
    assert sm.read_parquet(tmp_path).collect().to_pydict() == wanted
    assert sm.read_parquet(tmp_path / "year=1").count() == 1
    shutil.rmtree(tmp_path / "year=2")
    with pytest.raises(sm.DamagedData, match=r"year=2/part-00000\.parquet is missing"):
        sm.read_parquet(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"hash_version": 2},
        {"keys": [PartitionKey("k", "int32")]},
        {"partitions": 8},
        "an extra file",
        "some of the files",
    ],
    ids=str,
)
def test_a_manifest_that_may_not_hold_gives_no_partitioning(ctx, tmp_path, change):
    folder = tmp_path / "out"
    jobs.write_partitions(ctx, folder, BY_K)
    if change == "an extra file":
        pq.write_table(jobs.SCHEMA.empty_table(), folder / "extra.parquet")
    elif isinstance(change, dict):
        changed = ManifestFile(replace(Manifest.read(folder), **change), jobs.SCHEMA)
        (folder / PARQUET_NAME).write_bytes(changed.to_bytes())
    source = open_parquet(folder / "*[0246].parquet" if change == "some of the files" else folder)
    assert source.partitioning is None
    assert read_all(ctx, source)["k"].to_pylist() == [0, 2, 4, 6]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["out", "out/*.parquet", ""])
def test_a_part_that_is_changed_or_missing_is_damage(ctx, anywhere, path):
    folder, path = f"{anywhere.root}/out", f"{anywhere.root}/{path}"
    jobs.write_partitions(ctx, folder, BY_K, filesystem=anywhere.given)
    second = sorted(contents(anywhere, folder))[2]
    jobs.write_partitions(ctx, folder + "-twin", BY_K, filesystem=anywhere.given)
    twin = sorted(contents(anywhere, folder + "-twin").items())[2][1]
    for data, fault in [(twin, "is damaged, or is not the file"), (b"x", "has 1 bytes")]:
        put(anywhere, folder, {second: data})
        with pytest.raises(sm.DamagedData, match=f"{second} {fault}"):
            sm.read_parquet(path, filesystem=anywhere.given)
    anywhere.system.delete_file(f"{folder}/{second}")
    with pytest.raises(sm.DamagedData, match=f"{second} is missing"):
        sm.read_parquet(path, filesystem=anywhere.given)


@pytest.mark.parametrize("rows", [3, 1_200_000], ids=["pyarrow's writer", "our kernels"])
def test_a_part_of_another_output_with_the_same_statistics_is_told_apart(ctx, tmp_path, rows):
    for name in "ab":
        sm.from_arrow({"k": range(rows)}).shuffle("k", 1).write_parquet(tmp_path / name)
    opened = sm.read_parquet(tmp_path / "a")
    shutil.copy(tmp_path / "b" / "part-00000.parquet", tmp_path / "a")
    with pytest.raises(sm.DamagedData, match="is not the file that was written"):
        sm.read_parquet(tmp_path / "a")
    with pytest.raises(sm.DamagedData, match="is not the file that was written"):
        opened.collect()


def test_format_1_cannot_prove_its_parts_so_its_groups_are_made_again(session, tmp_path):
    def job(ctx):
        rows = sm.read_parquet(tmp_path / "out").group_by("k").agg(n=(None, "count"))
        return rows.collect().to_pydict()

    (tmp_path / "out").mkdir()
    files = []
    for name in (f"part-{p:05}.parquet" for p in range(4)):
        pq.write_table(pa.table({"k": [5]}), tmp_path / "out" / name)
        files.append({"name": name, "rows": 1, "bytes": (tmp_path / "out" / name).stat().st_size})
    fields = json.loads((SAMPLES / "0.1.0" / "output_by_key" / JSON_NAME).read_text())
    fields |= {"keys": [{"name": "k", "type": "int64"}], "rows": 4, "files": files}
    (tmp_path / "out" / JSON_NAME).write_text(json.dumps(fields))
    assert session.run(job)[0] == {"k": [5], "n": [4]}
    files[0]["rows"] = 2
    (tmp_path / "out" / JSON_NAME).write_text(json.dumps(fields))
    with pytest.raises(sm.DamagedData, match="has 1 rows, but was written with 2"):
        open_parquet(tmp_path / "out")


def flipped(data, start):
    """Yield the bytes with one bit flipped, for each byte from ``start``."""
    for place in range(start, len(data)):
        yield data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :]


def test_a_flipped_bit_in_a_parts_footer_is_damage(ctx, tmp_path):
    sm.from_arrow({"k": range(300)}).write_parquet(tmp_path / "out")
    part = tmp_path / "out" / "part-00000-00000.parquet"
    data = part.read_bytes()
    for damaged in flipped(data, len(data) - 8 - pq.read_metadata(part).serialized_size):
        part.write_bytes(damaged)
        with pytest.raises(sm.DamagedData, match="damaged"):
            sm.read_parquet(tmp_path / "out")


def test_a_flipped_bit_in_the_manifest_is_damage_or_changes_nothing(ctx, tmp_path):
    jobs.write_partitions(ctx, tmp_path / "out", Partitioning(("k",), 1))
    path, wanted, caught = tmp_path / "out" / PARQUET_NAME, Manifest.read(tmp_path / "out"), 0
    for damaged in flipped(path.read_bytes(), 0):
        path.write_bytes(damaged)
        try:
            assert Manifest.read(tmp_path / "out") == wanted
        except sm.DamagedData:
            caught += 1
    assert caught > len(wanted.to_json())


def test_a_later_format_version_is_refused(tmp_path):
    text = json.dumps({"format": "spanmem-partitions", "format_version": 3}).encode()
    footer = {"spanmem.manifest": text, "spanmem.manifest_checksum": xxh3_64_hexdigest(text)}
    (tmp_path / PARQUET_NAME).write_bytes(empty_file(jobs.SCHEMA, footer))
    with pytest.raises(ValueError, match="format version 3; upgrade spanmem"):
        open_parquet(tmp_path)


def test_a_table_and_a_checkpoint_are_not_taken_for_each_other(ctx, tmp_path):
    with sm.DistTensor((2, 2), "float32") as x:
        x.save(tmp_path / "checkpoint")
        x.to_parquet(tmp_path / "table")
    with pytest.raises(ValueError, match="is a checkpoint, not a table"):
        sm.read_parquet(tmp_path / "checkpoint")
    with pytest.raises(ValueError, match="is Parquet, not a checkpoint"):
        sm.DistTensor.load(tmp_path / "table")
