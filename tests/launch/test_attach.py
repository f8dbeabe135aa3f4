"""Launchers are stood in for by their environment variables."""

import json
import os
import subprocess
import sys
from dataclasses import astuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.launch.rendezvous.environment import read_launch_environment

pytestmark = pytest.mark.slow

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
        ("OMPI_COMM_WORLD_RANK", {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}),
        ("SLURM_PROCID", {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": str(os.getpid())}),
    ],
    ids=["torchrun", "mpiexec", "mpirun", "srun"],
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


def test_calls_work_after_the_main_thread_has_ended():
    script = """if True:
        import threading, numpy as np, spanmem as sm
        ctx, ones = sm.init(device="cpu"), np.ones(6_000_000)
        def late():
            threading.main_thread().join()
            print(len(sm.all_gather(ones)))
            call = sm.all_reduce_async(ones)
            if ctx.rank:
                print(call.result().mean())
        threading.Thread(target=late).start()
    """
    assert launch("RANK", {"WORLD_SIZE": "2"}, script=script) == ["2\n", "2\n2.0\n"]


def test_the_shuffle_command_runs_alone_where_the_other_ranks_do_not_share_it(tmp_path):
    pq.write_table(pa.table({"k": range(100)}), tmp_path / "in.parquet")
    script = """if True:
        import os, sys, spanmem.cli
        folder, rank = sys.argv.pop(1), os.environ["RANK"]
        sys.argv[1:] = ["shuffle", folder + "/in.parquet", folder + "/" + rank, "--on=k", "--json"]
        spanmem.cli.main()
    """
    shared = {"WORLD_SIZE": "2", "SPANMEM_DEVICE": "cpu"}
    outputs = launch("RANK", shared, tmp_path, script=script)
    assert [json.loads(output)["ranks"] for output in outputs] == [1, 1]
    lonely = os.environ | shared | {"RANK": "2", "WORLD_SIZE": "3", "SPANMEM_STARTUP_TIMEOUT": "2"}
    done = subprocess.run([sys.executable, "-c", script, tmp_path], env=lonely, capture_output=True)
    assert b"so this process runs alone" in done.stderr
    assert [len(pq.read_table(tmp_path / name)) for name in "012"] == [100] * 3


def test_the_shuffle_command_refuses_two_inputs_for_one_output(tmp_path):
    for rank in "01":
        pq.write_table(pa.table({"k": range(100)}), tmp_path / rank)
    script = """if True:
        import os, sys, spanmem.cli
        folder, rank = sys.argv.pop(1), os.environ["RANK"]
        sys.argv[1:] = ["shuffle", folder + "/" + rank, folder + "/out", "--on=k", "--device=cpu"]
        spanmem.cli.main()
    """
    for output in launch("RANK", {"WORLD_SIZE": "2"}, tmp_path, script=script):
        assert f"IN is '{tmp_path}/0' on rank 0 and '{tmp_path}/1' on rank 1" in output
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


def test_a_scripts_classes_arrive_as_the_receivers_own():
    script = """if True:
        import dataclasses, enum, spanmem as sm
        Role = enum.Enum("Role", "TRAIN")
        @dataclasses.dataclass(frozen=True)
        class Rack:
            class Row(enum.Enum):
                FIRST = 1
            row: Row
        with sm.init(device="cpu") as ctx:
            if ctx.rank == 0:
                class Private:
                    answer = 42
            rack = Rack(Rack.Row.FIRST)
            print([ctx.split(color).size for color in (Role.TRAIN, rack)], end=" ")
            role, racks = sm.broadcast(Role.TRAIN), sm.all_gather(rack)
            print(role is Role.TRAIN, racks == [rack] * 2, sm.broadcast(ctx.rank or Private).answer)
    """
    assert launch("RANK", {"WORLD_SIZE": "2"}, script=script) == ["[2, 2] True True 42\n"] * 2


def test_ranks_take_the_longest_of_their_heartbeat_timeouts():
    script = """if True:
        import os, time, spanmem as sm
        with sm.init(device="cpu", heartbeat_timeout=[0.5, 600][int(os.environ["RANK"])]):
            time.sleep(2)
            print(sm.all_reduce(1))
    """
    assert launch("RANK", {"WORLD_SIZE": "2"}, script=script) == ["2\n"] * 2


OURS = {"SPANMEM_RUN_RANK": 0, "SPANMEM_RUN_SIZE": 1}
TORCHS = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "host0"}
SLURMS = {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        (OURS | TORCHS | {"TORCHELASTIC_RUN_ID": "none"}, ("torch", 1, 2, False)),
        (OURS | TORCHS, ("spanmem", 0, 1, True)),
        (TORCHS | SLURMS | {"SLURM_STEP_TASKS_PER_NODE": 2}, ("torch", 1, 2, True)),
        (TORCHS | SLURMS | {"SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, ("torch", 1, 2, False)),
    ],
)
def test_the_innermost_launcher_counts(variables, wanted, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert astuple(read_launch_environment())[:4] == wanted
