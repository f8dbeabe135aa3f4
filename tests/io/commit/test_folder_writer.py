import os

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.io.listing.manifest import Manifest
from spanmem.io.listing.partitioning import Partitioning
from spanmem.io.opening import open_parquet
from spanmem.io.parquet.writer.folder import ParquetFolderWriter
from tests.io import jobs
from tests.io.sources import as_rank

BY_K = Partitioning(("k",), 7)


def values_in(folder):
    return pq.read_table(folder)["k"].to_pylist()


def test_runs_read_back_by_rank_and_then_in_the_order_given(session, tmp_path):
    session.run(jobs.write_runs, tmp_path / "out")
    wanted, manifest = list(range(12 * session.size)), Manifest.read(tmp_path / "out")
    assert values_in(tmp_path / "out") == wanted
    assert (manifest.keys, manifest.rows) == ([], len(wanted))
    assert open_parquet(tmp_path / "out").partitioning is None
    session.run(jobs.rewrite, tmp_path / "out")
    assert values_in(tmp_path / "out") == wanted
    assert os.listdir(tmp_path) == ["out"] and len(os.listdir(tmp_path / "out")) == session.size + 1


def test_every_partition_has_a_file(session, tmp_path):
    session.run(jobs.write_partitions, tmp_path / "out", BY_K)
    found = [values_in(tmp_path / "out" / f"part-{p:05}.parquet") for p in range(7)]
    assert found == [[0], [], [2], [], [4], [], [6]]
    assert open_parquet(tmp_path / "out").partitioning == BY_K


def test_an_output_with_no_rows_keeps_its_schema(ctx, tmp_path):
    with ParquetFolderWriter(ctx, tmp_path / "out") as out:
        out.write(jobs.SCHEMA, [], jobs.ALLOWANCE)
        out.commit(None)
    assert pq.read_table(tmp_path / "out") == jobs.SCHEMA.empty_table()


def test_refusals_reach_all_ranks_and_leave_the_context_usable(pair, tmp_path):
    def job(ctx):
        def meanwhile():
            with ParquetFolderWriter(ctx, tmp_path / "late") as out:
                out.write(jobs.SCHEMA, [], jobs.ALLOWANCE)
                (tmp_path / "late").mkdir(exist_ok=True)
                out.commit(None)

        kinds = []
        for attempt in (
            lambda: jobs.write_runs(ctx, tmp_path / "old"),
            lambda: jobs.write_runs(ctx, tmp_path / "old" / "file", overwrite=True),
            lambda: jobs.write_runs(ctx, tmp_path / f"own-{ctx.rank}"),
            meanwhile,
        ):
            try:
                attempt()
            except Exception as error:
                kinds.append(type(error))
        return sm.all_gather(kinds)

    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "file").touch()
    kinds = [FileExistsError, NotADirectoryError, ValueError, FileExistsError]
    assert pair.run(job) == [[kinds] * 2] * 2
    assert sorted(os.listdir(tmp_path)) == ["late", "old"]


@pytest.mark.slow
@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("dies", [False, True])
def test_after_a_failure_the_old_version_stands_alone(pair, device, tmp_path, culprit, dies):
    pair.run(jobs.write_runs, tmp_path / "out")
    with pytest.raises(sm.RankFailed, match="killed" if dies else "on purpose") as caught:
        if dies:
            sm.run(jobs.fail_part_way, tmp_path / "out", culprit, True, ranks=2, device=device)
        else:
            pair.run(jobs.fail_part_way, tmp_path / "out", culprit)
    assert caught.value.rank == culprit
    assert os.listdir(tmp_path) == ["out"] and values_in(tmp_path / "out") == list(range(24))


def test_files_are_taken_only_as_they_can_be_written(ctx, tmp_path):
    taken, ahead, written = [], [], []

    def files():
        for value in range(30):
            taken.append(value)
            ahead.append(len(taken) - len(written))
            yield None, jobs.pieces(value)

    with ParquetFolderWriter(ctx, tmp_path / "out") as out:
        out.write(jobs.SCHEMA, files(), 128 << 20, written.append)
    assert sum(written) == 30 and max(ahead) <= 2
    assert os.listdir(tmp_path) == []


def test_a_partitioned_folder_is_read_by_partition(ctx, tmp_path):
    jobs.write_partitions(ctx, tmp_path / "out", BY_K)
    source = open_parquet(tmp_path / "out", filter=pc.field("k") != 4)
    shares = [source.read(as_rank(ctx, rank, 3), 1 << 20, by_partition=True) for rank in range(3)]
    found = [[(p, table.to_arrow()["k"].to_pylist()) for p, table in share] for share in shares]
    assert found == [[(0, [0]), (2, [2])], [], [(6, [6])]]
