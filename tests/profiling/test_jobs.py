"""Traces of real jobs."""

import errno
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import spanmem as sm
from spanmem.cli import group
from spanmem.cli.shuffle import shuffle_files
from spanmem.launch import session as sessions
from spanmem.profiling import trace
from tests.profiling import traces
from tests.profiling.traces import MiB
from tests.watch import until

SMALL = {"device_memory": "16MiB", "host_memory": "16MiB"}


def send_one_way(ctx):
    with sm.Shuffler(2) as shuffler:
        shuffler.insert_parts({1: bytes(3 * MiB)} if ctx.rank == 0 else {})
        shuffler.finish()
    return ctx.stats()


def raises(ctx):
    if ctx.rank == 1:
        raise KeyError("planted")
    sm.barrier()


def dies(ctx, path):
    if ctx.rank == 1:
        with ctx.runtime.recorder.phase("write"):
            until(lambda: "write" in traces.names(path)[1], "the span to be in the file")
            os.kill(os.getpid(), signal.SIGKILL)
    sm.barrier()


def test_a_sessions_trace_has_all_its_jobs_however_they_end(device, tmp_path):
    path = tmp_path / "t.json"
    with sm.Session(ranks=2, device=device, profile=path, **SMALL) as session:
        stats = session.run(send_one_way)
        with pytest.raises(KeyError):
            session.run(raises)
        found = traces.analysis(path)
        assert found.warnings() == ["Failed: rank 1 raised KeyError: 'planted'"]
        assert [[t.nbytes for t in rank.sent] for rank in found.ranks] == [[3 * MiB], []]
        assert [r.counts["received_bytes"] for r in found.ranks] == [
            s.received_bytes for s in stats
        ]
        assert all(bool(rank.gpu) == (device == "cuda") for rank in found.ranks)
        with pytest.raises(sm.RankFailed):
            session.run(dies, path)
    found, names = traces.analysis(path), traces.names(path)
    assert found.jobs == ["send_one_way", "raises", "dies"]
    assert found.warnings()[1].startswith("Failed: rank 1 was killed by signal 9")
    assert [rank.running for rank in found.ranks] == [False, True]
    assert names[0] >= {"job: dies", "insert", "send"} and names[1] >= {"job: dies", "write"}
    (receive,) = (span for span in traces.spans(path)[1] if span["name"] == "receive")
    assert receive["thread"].startswith("spanmem-receive")
    assert os.listdir(tmp_path) == ["t.json"]


def spill(megabytes, device="cpu"):
    part = (pytest.importorskip("cupy") if device == "cuda" else np).zeros(MiB, np.uint8)
    with sm.Shuffler(1) as shuffler:
        for _ in range(megabytes):
            shuffler.insert_parts({0: part})
        shuffler.finish()
        yield


def test_counters_follow_the_tiers(device, tmp_path, monkeypatch):
    monkeypatch.setenv("SPANMEM_PROFILE", str(path := tmp_path / "t.json"))
    with sm.init(device=device, **SMALL) as ctx:
        for _ in spill(64, device):
            stats = ctx.stats()
            until(
                lambda: path.exists() and trace.read(path).memory_samples[0][-1].disk >= 32 * MiB,
                "the file to catch up",
            )
    found = trace.read(path)
    most = found.memory_samples[0][0]._make(map(max, *found.memory_samples[0]))
    assert 8 * MiB < most.host <= stats.peak_host_bytes <= 16 * MiB
    assert (8 * MiB < most.device <= 16 * MiB) if device == "cuda" else not most.device
    assert found.summaries[0].counts["spilled_to_disk_bytes"] == stats.spilled_to_disk_bytes
    assert not ctx.runtime.recorder.watchers
    assert not [t for t in threading.enumerate() if t.name in ("spanmem-profile", "spanmem-trace")]


def test_a_job_that_computes_is_blamed_on_its_own_code(tmp_path):
    with sm.init(device="cpu", profile=tmp_path / "t.json"):
        sm.barrier()
        traces.compute(0.2)
    assert traces.diagnosis(tmp_path / "t.json").headline == "The likely bottleneck is your code."


def test_compiling_is_not_blamed_on_the_caller(tmp_path):
    import numba

    with sm.init(device="cpu", profile=tmp_path / "t.json"):
        assert numba.njit(lambda x: x + 1)(1) == 2
    assert traces.diagnosis(tmp_path / "t.json").headline.endswith("is compiling kernels.")


def test_a_forked_child_leaves_the_trace_alone(tmp_path):
    with sm.init(device="cpu", profile=tmp_path / "t.json") as ctx:
        if not (child := os.fork()):
            try:
                ctx.before_close[0]()
                os._exit(len(ctx.runtime.recorder.watchers))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    assert not traces.analysis(tmp_path / "t.json").warnings()


@pytest.mark.parametrize("name", ["missing/t.json", "script.py", "script.py/t", ".", "x" * 300])
def test_a_bad_path_fails_before_anything_starts(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "LocalLauncher", lambda chosen: pytest.fail("ranks were started"))
    (script := tmp_path / "script.py").write_text("kept")
    path = tmp_path / name
    for start in (lambda: sm.run(print, profile=path), lambda: sm.init(device="cpu", profile=path)):
        with pytest.raises(OSError, match=r"name a file in a folder|name another file"):
            start()
    error = CliRunner().invoke(group, ["run", "--profile", str(path), str(script)]).exception
    assert isinstance(error, OSError) and str(path) in str(error)
    assert (os.listdir(tmp_path), script.read_text()) == (["script.py"], "kept")


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_full_disk_leaves_the_earlier_trace_and_the_job_succeeds(
    has_unnamed_files, tmp_path, monkeypatch, caplog
):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    if not has_unnamed_files:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # which is all that NFS sees of it
    sm.init(device="cpu", profile=(path := tmp_path / "t.json")).close()
    earlier = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    sm.init(device="cpu", profile=path).close()
    assert (os.listdir(tmp_path), path.read_bytes()) == (["t.json"], earlier)
    assert caplog.text.count("cannot write the trace") == 1


@pytest.mark.slow
def test_the_shuffle_command(device, tmp_path):
    source, out, path = (str(tmp_path / name) for name in ("in.parquet", "out", "t.json"))
    pq.write_table(pa.table({"k": range(1000)}), source)
    words = ["shuffle", source, out, "--on=k", "--partitions=2", "--ranks=1", "--device", device]
    done = subprocess.run([sys.executable, "-m", "spanmem", *words, "--profile", path])
    assert done.returncode == 0 and traces.names(path)[0] >= {"read", "insert", "extract", "write"}
    with pytest.raises(ValueError, match="would be replaced with"):
        shuffle_files(source, out, "k", overwrite=True, profile=f"{out}/t.json")


def test_a_private_trace_stays_private_when_it_is_replaced(tmp_path):
    (path := tmp_path / "t.json").touch(0o600)
    sm.init(device="cpu", profile=path).close()
    assert trace.read(path).memory_samples and path.stat().st_mode & 0o777 == 0o600
