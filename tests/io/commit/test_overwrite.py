"""What ``overwrite`` replaces, what it refuses, and what two jobs at once leave."""

import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.io.commit import object_store
from spanmem.io.commit.committer import new_write_attempt
from spanmem.io.commit.overwrite import OverwritePolicy
from spanmem.io.filesystems.paths import locate
from spanmem.io.listing.manifest import PARQUET_NAME, TABLE_FORMAT
from spanmem.io.parquet.writer.folder import ParquetFolderWriter, WrittenParts, complete_manifest
from tests.io import jobs
from tests.io.folders import contents, parquet, put

PART = parquet(k=[1])
ICEBERG = "metadata/00001-1b2c3d4e-0000-4000-8000-1b2c3d4e5f60.metadata.json"


def write(where, folder, values=(7, 8)):
    sm.from_arrow({"k": values}).write_parquet(folder, overwrite=True, filesystem=where.given)


def save(where, folder):
    with sm.DistTensor((2, 2), "float32") as x:
        x.save(folder, overwrite=True, filesystem=where.given)


def values_in(where, folder):
    return sm.read_parquet(folder, filesystem=where.given).collect()["k"].to_pylist()


def assert_refused(where, folder, attempt, reason):
    before = contents(where, where.root)
    with pytest.raises(FileExistsError, match=f"{folder} cannot be overwritten: .*{reason}"):
        attempt()
    assert contents(where, where.root) == before


REFUSED = [
    ({"thesis.docx": b"PK", "raw/a.parquet": PART}, "holds the folder raw"),
    ({"thesis.docx": b"PK", "a.parquet": PART}, "thesis.docx, which is not Parquet"),
    ({"todo.txt": b""}, "todo.txt, which is not Parquet"),
    ({".env": b"KEY=1", "a.parquet": PART}, ".env, which is not Parquet"),
    ({".git/HEAD": b"x", "a.parquet": PART}, "holds the folder .git"),
    ({"year=1/notes.csv": b"a\n1\n", "year=1/a.parquet": PART}, "notes.csv, which is not"),
    ({"users.parquet": parquet(k=[1], age=[2]), "ids.parquet": PART}, "have different columns"),
    ({"ids.parquet": PART, "names.parquet": parquet(k=["a"])}, "have different columns"),
    ({"p1.parquet": parquet(a=[1]), "p2.parquet": PART}, "have different columns"),
    ({"train.parquet": PART, "test.parquet": PART}, "may be different tables"),
    ({"sales_v1.parquet": PART, "sales_v2.parquet": PART}, "may be different tables"),
    ({"part-0.parquet": PART, "holdout.parquet": PART}, "may be different tables"),
    ({"train-0-of-1.parquet": PART, "test-0-of-1.parquet": PART}, "may be different tables"),
    ({"a.parquet": PART, "_delta_log/0.json": b"{}"}, "is a Delta table"),
    ({"a.parquet": PART, ".hoodie/hoodie.properties": b"x"}, "is a Hudi table"),
    ({"data/a.parquet": PART, ICEBERG: b"{}"}, "is an Iceberg table"),
]


@pytest.mark.slow
def test_a_folder_of_anything_else_is_refused(ctx, anywhere):
    for number, (files, reason) in enumerate(REFUSED):
        folder = f"{anywhere.root}/{number}"
        put(anywhere, folder, files)
        assert_refused(anywhere, folder, lambda at=folder: write(anywhere, at), reason)
        assert_refused(anywhere, folder, lambda at=folder: save(anywhere, at), "")


@pytest.mark.slow
def test_a_folder_inside_a_managed_table_is_refused(ctx, anywhere):
    files = {"d/_delta_log/0.json": b"{}", "d/y=1/m=2/a.parquet": PART}
    put(anywhere, anywhere.root, files | {"i/data/a.parquet": PART, f"i/{ICEBERG}": b"{}"})
    for name, reason in [("d/y=1/m=2", "d is a Delta table"), ("i/data", "i is an Iceberg table")]:
        folder = f"{anywhere.root}/{name}"
        assert_refused(anywhere, folder, lambda at=folder: write(anywhere, at), reason)


@pytest.mark.slow
def test_the_parts_of_one_table_are_replaced_with_their_markers(ctx, anywhere):
    spark = {"part-0-a1.snappy.parquet": PART, "_SUCCESS": b"", ".part-0-a1.parquet.crc": b"x"}
    dask = {"part.0.parquet": PART, "part.1.parquet": parquet(k=[1], later=[2]), "_metadata": b"x"}
    hive = {"y=1/m=1/000000_0": PART, "y=2/m=1/000000_0": PART, "y=1_$folder$": b""}
    names = "data_0", "00000000", "a", "part-00001-1b2c3d4e-face-4000-8000-1b2c3d4e5f60-c000.zstd"
    several_tools = {f"{name}.parquet": PART for name in names}
    for number, files in enumerate([spark, dask, hive, several_tools, {".DS_Store": b"x"}]):
        folder = f"{anywhere.root}/{number}"
        put(anywhere, folder, files)
        write(anywhere, folder)
        assert values_in(anywhere, folder) == [7, 8] and len(contents(anywhere, folder)) == 2


@pytest.mark.parametrize("make", [write, save])
def test_an_earlier_output_is_replaced_only_by_its_own_kind_with_nothing_added(ctx, anywhere, make):
    folder, other = f"{anywhere.root}/out", save if make is write else write
    make(anywhere, folder)
    put(anywhere, folder, {"_SUCCESS": b""})
    make(anywhere, folder)
    assert len(contents(anywhere, folder)) == 2
    assert_refused(anywhere, folder, lambda: other(anywhere, folder), "holds a .*, not a")
    put(anywhere, folder, {"more.parquet": PART})
    assert_refused(anywhere, folder, lambda: make(anywhere, folder), "more.parquet has been added")


def test_save_never_replaces_parquet_files(ctx, anywhere):
    put(anywhere, anywhere.root, {"out/a.parquet": PART})
    folder = f"{anywhere.root}/out"
    assert_refused(anywhere, folder, lambda: save(anywhere, folder), "is not a checkpoint")


def test_a_damaged_output_can_be_written_again(ctx, anywhere):
    folder = f"{anywhere.root}/out"
    write(anywhere, folder)
    put(anywhere, folder, dict.fromkeys(contents(anywhere, folder), b"cut"))
    write(anywhere, folder, [9])
    assert values_in(anywhere, folder) == [9]


@pytest.mark.slow
def test_a_folder_that_holds_the_input_is_replaced_only_if_it_is_that_input(ctx, anywhere):
    root = anywhere.root

    def copy(source, target):
        rows = sm.concat([sm.read_parquet(source, ["k"], filesystem=anywhere.given)])
        rows.write_parquet(target, overwrite=True, filesystem=anywhere.given)

    put(anywhere, root, {"t/y=1/a.parquet": PART, "t/y=2/a.parquet": parquet(k=[2])})
    sm.from_arrow({"k": range(9)}).shuffle("k", 2).write_parquet(f"{root}/o", False, anywhere.given)
    for source, target in [
        ("t/y=1", "t"),
        ("t/*=1", "t"),
        ("t/y=1/a.parquet", "t/y=1"),
        ("t", "t/y=1"),
        ("o/part-00000*", "o"),
    ]:
        source, target = f"{root}/{source}", f"{root}/{target}"
        assert_refused(anywhere, target, lambda a=source, b=target: copy(a, b), "not that input")
    for source in ("t", "t/*.parquet"):
        copy(f"{root}/{source}", f"{root}/t")
        assert values_in(anywhere, f"{root}/t") == [1, 2]


def test_named_files_that_the_job_reads_as_one_table_are_replaced(ctx, anywhere):
    folder = f"{anywhere.root}/months"
    put(anywhere, folder, {"january.parquet": PART, "march.parquet": parquet(k=[2])})
    rows = sm.read_parquet(folder, filesystem=anywhere.given)
    rows.write_parquet(folder, overwrite=True, filesystem=anywhere.given)
    assert values_in(anywhere, folder) == [1, 2] and len(contents(anywhere, folder)) == 2


@pytest.mark.slow
def test_hive_folders_that_are_each_an_output_are_one_table(ctx, anywhere):
    folder = f"{anywhere.root}/t"
    write(anywhere, f"{folder}/day=1")
    write(anywhere, f"{folder}/day=2")
    rows = sm.read_parquet(folder, filesystem=anywhere.given)
    rows.write_parquet(folder, overwrite=True, filesystem=anywhere.given)
    assert values_in(anywhere, folder) == [7, 8, 7, 8] and len(contents(anywhere, folder)) == 2


def test_an_earlier_output_may_be_read_by_a_list_of_all_its_parts(ctx, tmp_path):
    def copy(source, target):
        sm.read_parquet(source).write_parquet(target, overwrite=True)

    for day in (1, 2):
        sm.from_arrow({"k": range(9)}).shuffle("k", 2).write_parquet(tmp_path / f"day={day}")
    folder = tmp_path / "day=1"
    for source in (tmp_path, sorted(folder.glob("part-*"))[:1]):
        with pytest.raises(FileExistsError, match="not that input"):
            copy(source, folder)
    copy(sorted(folder.iterdir()), folder)
    assert sorted(pq.read_table(folder)["k"].to_pylist()) == list(range(9))


def test_a_file_added_while_the_job_runs_is_kept(ctx, anywhere):
    folder = f"{anywhere.root}/out"
    write(anywhere, folder)
    with ParquetFolderWriter(ctx, folder, True, anywhere.given) as out:
        out.write(jobs.SCHEMA, [(None, jobs.pieces(1))], jobs.ALLOWANCE)
        put(anywhere, folder, {"_notes.txt": b"mine"})
        with pytest.raises(FileExistsError, match=r"_notes\.txt has been added"):
            out.commit(None)
    assert values_in(anywhere, folder) == [7, 8] and len(contents(anywhere, folder)) == 3


def test_every_rank_gets_the_refusal(pair, tmp_path):
    def job(ctx):
        with pytest.raises(FileExistsError, match="holds the folder raw"):
            sm.read_parquet(tmp_path / "raw").write_parquet(tmp_path, overwrite=True)
        return sm.all_reduce(1)

    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "a.parquet").write_bytes(PART)
    assert pair.run(job) == [2, 2]


def modes_in(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o700, 0o600), (0o2775, 0o664)])
def test_permissions_stay(ctx, tmp_path, folder_mode, file_mode):
    group = 54321 if os.geteuid() == 0 else os.getegid()
    with sm.DistTensor((2, 2), "float32") as x:
        for name, writer in {
            "table": sm.from_arrow({"k": [1]}).write_parquet,
            "tensor": x.to_parquet,
            "checkpoint": x.save,
            "npy": lambda folder, overwrite: x.to_npy(folder / "x.npy", overwrite),
            "parts": lambda folder, overwrite: x.to_parts(folder / "x", overwrite),
        }.items():
            folder = tmp_path / name
            writer(folder, False)
            for path in [folder, *folder.iterdir()]:
                os.chown(path, -1, group)
                path.chmod(folder_mode if path == folder else file_mode)
            writer(folder, True)
            assert stat.S_IMODE(folder.stat().st_mode) == folder_mode
            assert modes_in(folder) == {file_mode}
            assert {path.stat().st_gid for path in [folder, *folder.iterdir()]} == {group}


def test_the_staging_folder_of_a_private_folder_is_private(ctx, tmp_path):
    (tmp_path / "out").mkdir(0o700)
    with ParquetFolderWriter(ctx, tmp_path / "out", True):
        assert len(os.listdir(tmp_path)) == 2 and modes_in(tmp_path) == {0o700}


def test_the_staging_folder_of_private_files_in_an_open_folder_is_private(ctx, tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    folder.chmod(0o755)
    (folder / "a.parquet").write_bytes(PART)
    (folder / "a.parquet").chmod(0o640)
    with ParquetFolderWriter(ctx, folder, True) as out:
        assert modes_in(tmp_path) == {0o755, 0o750}
        out.write(jobs.SCHEMA, [], jobs.ALLOWANCE)
        out.commit(None)
    assert (modes_in(tmp_path), modes_in(folder)) == ({0o755}, {0o640})


def test_to_npy_replaces_no_other_kind_of_file(ctx, tmp_path):
    (tmp_path / "thesis").write_bytes(b"Chapter 1")
    (tmp_path / "empty").touch()
    with sm.DistTensor((2, 2), "float32") as x:
        with pytest.raises(FileExistsError, match="another kind of file"):
            x.to_npy(tmp_path / "thesis", overwrite=True)
        x.to_npy(tmp_path / "empty", overwrite=True)
    assert (tmp_path / "thesis").read_bytes() == b"Chapter 1"
    assert np.load(tmp_path / "empty").shape == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_jobs_at_once_one_wins_whole(ctx, anywhere, overwrite):
    def job(folder, value, together):
        policy = OverwritePolicy(TABLE_FORMAT, overwrite)
        with new_write_attempt(locate(folder, anywhere.given), policy) as output:
            written, files = WrittenParts(), [(None, jobs.pieces(value))] * 2
            written.add(ctx, output.staging, jobs.SCHEMA, files, jobs.ALLOWANCE)
            together.wait(60)
            try:
                output.publish(complete_manifest(output.staging, [written], None))
            except FileExistsError:
                return None
            return value

    for round in range(3):
        folder, together = f"{anywhere.root}/{round}", threading.Barrier(2)
        if overwrite:
            write(anywhere, folder)
        with ThreadPoolExecutor(2) as pool:
            outcomes = list(pool.map(job, [folder] * 2, [1, 2], [together] * 2))
        winners = [value for value in outcomes if value]
        # On a disk, the second may replace the first, whole.
        assert len(winners) == 1 or (overwrite and anywhere.kind == "disk" and winners)
        assert values_in(anywhere, folder) in [[value] * 2 for value in winners]
        assert len(contents(anywhere, folder)) == 3


def test_a_job_that_ends_later_leaves_the_first_ones_output(ctx, store):
    folder = f"{store.root}/out"
    with ParquetFolderWriter(ctx, folder, True, store.given) as slow:
        slow.write(jobs.SCHEMA, [(None, jobs.pieces(1))], jobs.ALLOWANCE)
        write(store, folder)
        slow.write(jobs.SCHEMA, [(None, jobs.pieces(2))], jobs.ALLOWANCE)
        assert values_in(store, folder) == [7, 8] and len(contents(store, folder)) == 2
        with pytest.raises(FileExistsError, match="another job wrote"):
            slow.commit(None)
    assert values_in(store, folder) == [7, 8] and len(contents(store, folder)) == 2


@pytest.mark.parametrize("shuffled", [False, True])
def test_all_ranks_of_an_overtaken_job_get_the_refusal(pair, ctx, s3, shuffled):
    system, folder = s3.system, f"bucket/overtaken-{ctx.device}-{shuffled}"

    def job(ctx):
        def with_a_rival_commit(table):
            if ctx.rank == 0 and table["k"].to_arrow()[0].as_py() == 0:
                with new_write_attempt(
                    locate(folder, system), OverwritePolicy(TABLE_FORMAT, True)
                ) as out:
                    out.publish(complete_manifest(out.staging, [WrittenParts(jobs.SCHEMA)], None))
            return table

        rows = sm.from_arrow(pa.table({"k": [] if ctx.rank else [0, 1, 2]}, jobs.SCHEMA))
        rows = rows.map_batches(with_a_rival_commit, jobs.SCHEMA)
        with pytest.raises(FileExistsError, match="another job wrote"):
            (rows.shuffle("k", 4) if shuffled else rows).write_parquet(folder, filesystem=system)
        return sm.all_reduce(1)

    assert pair.run(job) == [2, 2]
    assert len(contents(s3, folder)) == 2


@pytest.mark.slow
def test_what_a_killed_job_left_is_passed_over_and_removed(ctx, store, monkeypatch):
    monkeypatch.setattr(object_store, "COMMIT_LOCK_SECONDS", 0.1)
    folder, token = f"{store.root}/out", "0123456789ab"
    left = {f"_spanmem-{step}-{token}": b"" for step in ("draft", "commit")}
    for overwrite in (False, True):
        put(store, folder, left | {f"part-00000.{token}.parquet": b"half"})
        assert not overwrite or values_in(store, folder) == [1]
        sm.from_arrow({"k": [1]}).write_parquet(folder, overwrite, store.given)
        assert values_in(store, folder) == [1] and len(contents(store, folder)) == 2


def test_a_part_copied_from_another_output_is_neither_ignored_nor_deleted(ctx, store):
    folder = f"{store.root}/out"
    write(store, folder)
    put(store, folder, {"part-00000-00000.0123456789ab.parquet": PART})
    with pytest.raises(sm.DamagedData, match="is not a part of that output"):
        values_in(store, folder)
    assert_refused(store, folder, lambda: write(store, folder), "has been added")
    store.system.delete_file(f"{folder}/{PARQUET_NAME}")
    assert sorted(values_in(store, folder)) == [1, 7, 8]


def test_a_subtree_of_a_disk_is_written_as_a_disk(ctx, tmp_path):
    subtree = pa.fs.SubTreeFileSystem(str(tmp_path), pa.fs.LocalFileSystem())
    sm.from_arrow({"k": [1]}).write_parquet("out", filesystem=subtree)
    assert pq.read_table(tmp_path / "out" / "part-00000-00000.parquet")["k"].to_pylist() == [1]
