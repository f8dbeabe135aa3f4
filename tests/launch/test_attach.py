"""Launchers are stood in for by their environment variables."""

import os
import subprocess
import sys

import pytest

import spanmem as sm

SCRIPT = """
import sys, spanmem as sm
for round in range(2):
    with sm.init(device=sys.argv[1], device_memory="64MiB") as ctx, sm.Shuffler(4) as s:
        s.insert({"k": range(1000)}, "k")
        if sys.argv[2:] and ctx.rank == 0:
            raise OverflowError("planted")
        s.finish()
        rows = sum(len(piece) for p in s.local_partitions for piece in s.extract(p))
        print(ctx.rank, sum(sm.all_gather(rows)))
"""


def launch(rank_name, shared, *arguments, script=SCRIPT):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", script, *arguments],
            env={**os.environ, **shared, rank_name: str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    return [rank.communicate()[0] for rank in ranks]


@pytest.mark.parametrize(
    ("rank_name", "shared"),
    [
        ("RANK", {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": str(os.getpid())}),
        ("PMI_RANK", {"PMI_SIZE": "2"}),
        ("SLURM_PROCID", {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": str(os.getpid())}),
    ],
    ids=["torchrun", "mpiexec", "srun"],
)
def test_processes_on_one_host_find_each_other(device, rank_name, shared):
    assert launch(rank_name, shared, device) == ["0 2000\n" * 2, "1 2000\n" * 2]


def test_an_error_reaches_the_other_rank():
    _, other = launch("RANK", {"WORLD_SIZE": "2"}, "cpu", "fail")
    assert "RankFailed: rank 0 raised OverflowError: planted" in other


def test_a_script_that_never_closes_its_context_has_not_died():
    script = "import spanmem as sm; sm.init(device='cpu').rank and sm.barrier()"
    _, other = launch("RANK", {"WORLD_SIZE": "2"}, script=script)
    assert "rank 0 ended its job without calling barrier()" in other


def test_alone():
    with sm.init(device="cpu") as ctx:
        assert (ctx.rank, ctx.size, sm.all_gather("x")) == (0, 1, ["x"])
        with pytest.raises(RuntimeError, match="is a rank already"):
            sm.init(device="cpu")
    with pytest.raises(ValueError, match="closed"):
        sm.barrier(ctx)
    with pytest.raises(ValueError, match="cannot start ranks"):
        sm.init(device="cpu", ranks=2)


def test_several_hosts_are_refused(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="on several hosts"):
        sm.init(device="cpu")
