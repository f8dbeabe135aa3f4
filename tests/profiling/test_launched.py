"""Traces of ranks that a launcher started."""

import os
import subprocess
import sys

import pytest

from tests.profiling import traces

PRELUDE = """
import json, os, time
import spanmem as sm
from spanmem.profiling import clock, relay

rank = int(os.environ["RANK"])
"""


@pytest.fixture
def launch(tmp_path):
    def launch(script, ranks=2):
        (tmp_path / "s.py").write_text(PRELUDE + script)
        return subprocess.run(
            [sys.executable, "-m", "spanmem", "run", f"-n{ranks}", "--profile=t.json", "s.py"],
            cwd=tmp_path,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
        )

    return launch


def test_ranks_with_other_clocks_and_disks_that_never_close(launch, tmp_path):
    done = launch("""
if rank:
    clock.monotonic_ns = lambda: time.monotonic_ns() - 3600 * 10**9
    os.environ["SPANMEM_PROFILE"] = "/not/on/this/host.json"
ctx = sm.init()
with ctx.runtime.recorder.phase("both"):
    sm.barrier()
if rank:
    try:
        sm.recv(0)
    except sm.RankFailed:  # rank 0 has ended
        with ctx.runtime.recorder.phase("late"):
            pass
""")
    assert done.returncode == 0
    assert done.stderr == "spanmem: no GPU is visible, so this runs on the CPU\n"
    found, spans = traces.analysis(tmp_path / "t.json"), traces.spans(tmp_path / "t.json")
    assert found.jobs == ["s.py"] and not any(rank.running for rank in found.ranks)
    both = [span for rank in (0, 1) for span in spans[rank] if span["name"] == "both"]
    overlap = min(s["ts"] + s["dur"] for s in both) - max(s["ts"] for s in both)
    assert overlap >= -found.ranks[1].clock_error - 2 and found.ranks[1].clock_error < 10**7
    assert "late" in traces.names(tmp_path / "t.json")[1]


def test_a_rank_that_dies_and_one_that_hangs_are_not_waited_for(launch, tmp_path):
    done = launch(
        """
relay.FAILURE_SECONDS = 0.2
os.mkfifo(f"gate{rank}")
try:
    with sm.init(device="cpu") as ctx:
        sm.barrier()
        if rank == 1:
            while not os.path.exists("t.json"):
                os.sched_yield()
            os._exit(3)
        if rank == 2:
            open("gate2").close()
        sm.barrier()
finally:
    if rank == 0:
        open("gate2", "w").close()
""",
        ranks=3,
    )
    assert done.returncode == 3 and "the trace stops here, while rank 2 goes on" in done.stderr
    failure, *_, unfinished = traces.analysis(tmp_path / "t.json").warnings()
    assert failure == "Failed: rank 1 died"
    assert unfinished.startswith("Unfinished: the record of ranks 1 and 2 stops")


def test_a_writer_that_is_killed_leaves_what_it_knew(launch, tmp_path):
    script = """
with sm.init(device="cpu"):
    while not os.path.exists("t.json"):
        os.sched_yield()
    os.kill(os.getpid(), 9)
"""
    assert launch(script, ranks=1).returncode == 128 + 9
    assert traces.names(tmp_path / "t.json") == {0: {"job: s.py"}}
    assert sorted(os.listdir(tmp_path)) == ["s.py", "t.json"]


def test_a_script_that_never_joins_is_pointed_out(tmp_path):
    line = [sys.executable, "-m", "spanmem", "run", "-n1", "--profile", tmp_path / "t", "true"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.stderr == "spanmem: no trace was written; the script must call sm.init()\n"
