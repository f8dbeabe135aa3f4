"""File systems that cannot rename: moto's S3 on loopback, and fsspec's memory."""

import json
import secrets
import subprocess
import sys

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import spanmem as sm
from spanmem.io.commit import object_store
from spanmem.io.listing.partitioning import Partitioning
from spanmem.io.opening import open_csv, open_ipc, open_json, open_parquet
from spanmem.io.parquet.writer.folder import ParquetFolderWriter
from tests.io import jobs
from tests.io.sources import read_all, read_in_shares

pytestmark = pytest.mark.slow


def names_in(system, folder):
    found = system.get_file_info(pafs.FileSelector(folder, allow_not_found=True, recursive=True))
    return sorted(info.base_name for info in found if info.is_file)


def values_in(ctx, path, filesystem=None):
    return read_all(ctx, open_parquet(path, filesystem=filesystem))["k"].to_pylist()


def test_all_formats_are_read(ctx, store):
    data, root = pa.table({"k": range(20_000)}), store.root
    for year in (2024, 2025):
        pq.write_table(data, f"{root}/p/year={year}/a.parquet", filesystem=store.system)
    texts = {"a.csv": "k\n" + "".join(f"{i}\n" for i in range(20_000)), "p/_SUCCESS": ""}
    texts["a.json.gz"] = "\n".join(map(json.dumps, data.to_pylist()))
    for name, text in texts.items():
        with store.system.open_output_stream(f"{root}/{name}") as sink:
            sink.write(text.encode())
    with store.system.open_output_stream(f"{root}/a.arrow") as sink:
        feather.write_feather(data, sink, chunksize=3000)
    for source in (
        open_parquet(f"{root}/p", ["k"], pc.field("year") == 2025, store.given),
        open_parquet(f"{root}/p/*=2024", ["k"], filesystem=store.given),
        open_csv(f"{root}/*.csv", filesystem=store.given),
        open_json(f"{root}/a.json.gz", filesystem=store.given),
        open_ipc(f"{root}/**/a.arro[w]", filesystem=store.given),
    ):
        assert read_in_shares(ctx, source, 2).equals(data), source.description
    with pytest.raises(FileNotFoundError, match="there is no file or folder"):
        open_parquet(f"{root}/none", filesystem=store.given)


def test_the_old_version_stands_until_the_manifest_is_written(ctx, store, monkeypatch):
    folder, system = f"{store.root}/out", store.given
    with ParquetFolderWriter(ctx, folder, False, system) as out:
        out.write(jobs.SCHEMA, [(None, jobs.pieces(1))], jobs.ALLOWANCE)
        with pytest.raises(FileNotFoundError, match="no data files"):
            open_parquet(folder, filesystem=system)
    assert names_in(store.system, folder) == []
    pq.write_table(pa.table({"k": [1]}), f"{folder}/foreign.parquet", filesystem=store.system)
    with pytest.raises(FileExistsError):
        jobs.write_runs(ctx, folder, filesystem=system)
    with ParquetFolderWriter(ctx, folder, True, system) as out, monkeypatch.context() as crash:
        out.write(jobs.SCHEMA, [(None, jobs.pieces(2))], jobs.ALLOWANCE)
        assert values_in(ctx, folder, system) == [1]
        crash.setattr(object_store.ObjectStagingFolder, "delete", lambda *arguments: None)
        out.commit(None)
    assert "foreign.parquet" in names_in(store.system, folder)
    assert values_in(ctx, folder, system) == values_in(ctx, f"{folder}/*.parquet", system) == [2]
    jobs.rewrite(ctx, folder, system)
    assert values_in(ctx, folder, system) == [2] and len(names_in(store.system, folder)) == 2


def test_ranks_write_together_and_clean_up_after_a_failure(pair, ctx, s3):
    folder, by_k = f"bucket/{secrets.token_hex(4)}", Partitioning(("k",), 3)
    pair.run(jobs.write_partitions, s3.uri(folder), by_k)
    before = names_in(s3.system, folder)
    for culprit in (0, 1):
        with pytest.raises(sm.RankFailed, match="on purpose"):
            pair.run(jobs.fail_part_way, folder, culprit, False, s3.system)
        assert names_in(s3.system, folder) == before
    source = open_parquet(s3.uri(folder))
    assert source.partitioning == by_k and source.description == f"Parquet s3://{folder}, 3 files"
    assert read_all(ctx, source)["k"].to_pylist() == [0, 2]


def test_a_bucket_is_never_replaced(ctx, s3):
    jobs.write_runs(ctx, "bucket/kept", overwrite=True, filesystem=s3.system)
    with pytest.raises(ValueError, match="a whole bucket"):
        jobs.write_runs(ctx, "bucket", overwrite=True, filesystem=s3.system)


def test_the_command_takes_uris(s3):
    with s3.system.open_output_stream("bucket/command/in.csv") as sink:
        sink.write(b"k\n1\n2\n3\n")
    paths = [s3.uri(f"bucket/command/{name}") for name in ("in.csv", "out")]
    command = [sys.executable, "-m", "spanmem", "shuffle", *paths, "--on=k", "--device=cpu"]
    done = subprocess.run([*command, "--partitions=2"], capture_output=True, text=True)
    assert done.stdout.startswith("3 rows into 2 partitions in s3://bucket/command/out\n")
    found = pq.read_table("bucket/command/out", filesystem=s3.system)
    assert sorted(found["k"].to_pylist()) == [1, 2, 3]
