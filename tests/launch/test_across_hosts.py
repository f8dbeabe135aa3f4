"""`init` on three hosts, under real launchers. Slurm is stood in for by its variables."""

import itertools
import json
import os
import sys

import pyarrow.parquet as pq
import pytest

from tests import engines, oracle, samples
from tests.hosts import Hosts
from tests.launch import jobs, program
from tests.profiling import traces
from tests.watch import lane_on_one_host, until

pytestmark = pytest.mark.slow


def toured(job, per_host=1):
    """The transport, and rank 0's lanes."""
    assert set(job.wait()) == {0}, job.output
    ranks, facts = zip(*program.reports(job.output), strict=True)
    assert ranks == tuple(range(3 * per_host))
    assert [each["host"] for each in facts] == [f"host{rank // per_host}" for rank in ranks]
    assert all(set(each["lanes"]) <= set(each["used"]) for each in facts), facts
    (transport,) = {each["transport"] for each in facts}
    return transport, facts[0]["lanes"]


def traced(path):
    """The names of the spans that all ranks have."""
    found = traces.analysis(path)
    assert [rank.host for rank in found.ranks] == ["host0", "host1", "host2"]
    assert not found.warnings()
    return set.intersection(*traces.names(path).values())


def tls(folder):
    files = engines.certificates(folder)
    return {"tls_ca_file": files.ca, "tls_cert": files.cert, "tls_key": files.key}


def test_torchrun_beside_the_programs_process_group(hosts, device, tmp_path):
    argv = program.argv(program.tour_beside_torch, device=device, profile=tmp_path / "t")
    job = engines.torchrun(hosts, argv)
    assert toured(job) == ("tcp", ["nccl" if device == "cuda" else "tcp"] * 2)
    assert "job: tests.launch.program" in traced(tmp_path / "t")


def test_mpiexec_beside_the_programs_own_messages(hosts, tmp_path):
    argv = program.argv(program.tour_beside_mpi, device="cpu", profile=tmp_path / "t")
    assert toured(engines.mpiexec(hosts, argv)) == ("mpi", ["mpi", "mpi"])
    assert traced(tmp_path / "t") >= {"insert", "send", "receive"}


def test_srun_with_two_ranks_a_host_and_tls(hosts, tmp_path):
    job = engines.srun(hosts, program.argv(program.tour, device="cpu", **tls(tmp_path)), per_host=2)
    assert toured(job, per_host=2) == ("tls", [lane_on_one_host(), *["tls"] * 4])
    assert not os.listdir(hosts.home / ".cache/spanmem/meetings")


@pytest.mark.exhaustive
def test_mpi_carries_a_message_of_over_2_gib(tmp_path):
    with Hosts(tmp_path, count=2) as hosts:
        job = engines.mpiexec(hosts, program.argv(program.send_over_2_gib))
        assert job.wait() == [0], job.output
        assert program.reports(job.output) == [[True, 3 * 258]]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("launcher", "lanes", "transport", "lane"),
    [
        (engines.srun, "nccl", "tcp", "nccl"),
        (engines.srun, "none", "tcp", "tcp"),
        (engines.mpiexec, "nccl", "mpi", "nccl"),
        (engines.mpiexec, "none", "mpi", "mpi"),
    ],
)
def test_gpus(hosts, launcher, lanes, transport, lane):
    job = launcher(hosts, program.argv(program.tour, device="cuda", lanes=lanes))
    assert toured(job) == (transport, [lane, lane])


@pytest.mark.gpu
def test_of_ranks_that_share_a_gpu_only_the_first_joins_nccl(hosts):
    job = engines.srun(hosts, program.argv(program.tour, device="cuda"), per_host=2)
    assert toured(job, per_host=2) == ("tcp", ["mapped", "nccl", "tcp", "nccl", "tcp"])


@pytest.mark.gpu
def test_ranks_go_on_after_nccls_first_has_left(hosts):
    job = engines.srun(
        hosts, program.argv(program.outlast_rank_0, device="cuda", device_memory=1 << 28)
    )
    assert job.wait() == [0] * 3, job.output
    assert program.reports(job.output) == [[rank, "nccl", 1 << 20, "tcp"] for rank in (1, 2)]


def assert_rank_1_is_blamed(folder, fault, output):
    assert jobs.blames(folder) == {0: 1, 2: 1}, (folder.name, output)
    for path in folder.glob("rank-*"):
        assert jobs.REASONS[fault] in path.read_text(), (folder.name, output)
    assert (folder / "closed-0").exists() and (folder / "closed-2").exists(), (folder.name, output)


def fail_in_turn(hosts, folder, cases, **settings):
    commands = {"cut": hosts.cut_command(1), "heal": hosts.heal_command()}
    settings = {"heartbeat_timeout": 4, "spill_dir": folder / "spill"} | settings
    argv = program.argv(program.fail_in_turn, folder=folder, cases=cases, **commands, **settings)
    job = engines.srun(hosts, argv)
    assert job.wait(280) == [0] * 3, job.output
    assert not os.listdir(folder / "spill")
    for phase, fault in cases:
        assert_rank_1_is_blamed(folder / f"{fault}-{phase}", fault, job.output)


@pytest.mark.parametrize("fault", jobs.FAULTS)
def test_each_fault_in_each_phase(hosts, fault, tmp_path):
    fail_in_turn(hosts, tmp_path, list(itertools.product(jobs.PHASES, [fault])), device="cpu")


def test_each_fault_under_tls(hosts, tmp_path):
    cases = [("transfer", fault) for fault in jobs.FAULTS]
    fail_in_turn(hosts, tmp_path, cases, device="cpu", **tls(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("fault", jobs.FAULTS)
def test_nccl_is_aborted_and_the_gpu_stays_usable(hosts, fault, tmp_path):
    cases = [("transfer" if fault == "raises" else "nccl", fault)]
    budgets = {"device_memory": "256MiB", "host_memory": "64MiB"}
    fail_in_turn(hosts, tmp_path, cases, device="cuda", heartbeat_timeout=8, **budgets)


@pytest.mark.gpu
def test_when_nccl_itself_fails_the_rows_go_another_way(hosts, tmp_path):
    where = {"folder": tmp_path, "phase": "nccl", "fault": "raises", "device_memory": "256MiB"}
    job = engines.srun(hosts, program.argv(program.fail, device="cuda", **where))
    assert job.wait() == [0] * 3, job.output
    assert program.reports(job.output) == [[rank, 3_600_000, ["tcp"] * 2] for rank in range(3)]
    assert "NCCL failed on rank 1 (planted)" in job.output


@pytest.mark.parametrize("fault", jobs.FAULTS)
def test_each_fault_under_mpiexec(hosts, fault, tmp_path):
    where = {"folder": tmp_path, "phase": "transfer", "fault": fault, "cut": hosts.cut_command(1)}
    job = engines.mpiexec(
        hosts, program.argv(program.fail, device="cpu", heartbeat_timeout=6, **where)
    )
    if fault == "cut":  # mpiexec waits for its helper on that host
        until(lambda: len(list(tmp_path.glob("closed-*"))) == 3, "the ranks to give up")
        hosts.heal()
    assert job.wait() != [0]
    if fault != "killed":  # after which mpiexec ends the others at once
        assert_rank_1_is_blamed(tmp_path, fault, job.output)


def test_a_rank_hears_of_a_cut_between_two_others(hosts, tmp_path):
    script = """if True:
        import pathlib, sys, spanmem as sm
        from tests.watch import until
        ctx, folder = sm.init(device="cpu", heartbeat_timeout=4), pathlib.Path(sys.argv[1])
        (folder / f"joined-{ctx.rank}").touch()
        if ctx.rank == 2:
            try:
                sm.recv(source=0)
            except sm.RankFailed as error:
                (folder / "heard").write_text(error.reason)
        until((folder / "heard").exists, "rank 2")
    """
    job = engines.srun(hosts, ["-c", script, tmp_path])
    until(lambda: len(list(tmp_path.glob("joined-*"))) == 3, "the ranks to join")
    with hosts.cut(0, 1):
        assert job.wait() == [0] * 3, job.output
    assert "stopped answering" in (tmp_path / "heard").read_text()


@pytest.mark.parametrize(
    ("odd", "own_words", "others_words"),
    [
        (
            "secret='another of 16 or more'",
            "are the secret and the TLS files alike",
            "rank 1 did not",
        ),
        ("meeting_dir=sys.argv[1]", "which all hosts must share", "rank 1 did not call init()"),
        ("host_memory=1000", "too small to work in", "rank 1 raised ValueError"),
        ("interface='none0'", "host1 has no interface 'none0'", "rank 1 raised ValueError"),
        ("transport='tcp'", "'auto' on rank 0 and 'tcp' on rank 1", "give all ranks the same"),
    ],
)
def test_a_rank_that_cannot_join_is_named(hosts, odd, own_words, others_words, tmp_path):
    script = f"""if True:
        import os, pathlib, sys, spanmem.launch.attach, spanmem as sm
        from tests.watch import until
        rank, folder = os.environ["SLURM_PROCID"], pathlib.Path(sys.argv[1])
        (folder / f"ready-{{rank}}").touch()
        until(lambda: len(list(folder.glob("ready-*"))) == 3, "the others")
        odd = dict({odd}) if rank == "1" else {{}}
        sm.init(device="cpu", startup_timeout=float(sys.argv[2]), **odd)
    """
    job = engines.srun(hosts, ["-c", script, tmp_path, 4 if "did not" in others_words else 60])
    assert job.wait() == [1] * 3
    words = [others_words, own_words, others_words]
    for process, said in zip(job.processes, words, strict=True):
        assert said in hosts.output(process)


@pytest.mark.parametrize("launcher", ["mpiexec", "spanmem run"])
def test_the_shuffle_command(hosts, launcher, tmp_path):
    whole = samples.numbers(0, 90_000)
    pq.write_table(whole, tmp_path / "in.parquet", row_group_size=10_000)
    argv = ["-m", "spanmem", "shuffle", tmp_path / "in.parquet", tmp_path / "out", "--json"]
    argv += ["--on", "k", "--partitions", "5", "--device", "cpu"]
    if launcher == "mpiexec":
        job = engines.mpiexec(hosts, argv)
    else:
        run = [sys.executable, "-m", "spanmem", "run", "-n", "3", "-x", "SPANMEM_DEVICE=cpu"]
        job = engines.Job(hosts, [hosts.start(0, [*run, *argv])])
    assert job.wait() == [0], job.output
    summary = json.loads(job.output)
    assert (summary["ranks"], summary["rows"]) == (3, 90_000) and summary["sent_bytes"]
    places = oracle.partitions_of_integers(whole["k"], 5)
    for partition, path in enumerate(sorted((tmp_path / "out").glob("part-*.parquet"))):
        assert pq.read_table(path) == whole.filter(places == partition)


@pytest.mark.parametrize("case", ["only rank 0", "a disk each"])
def test_the_shuffle_command_runs_alone_where_it_is_not_shared(hosts, case, tmp_path):
    pq.write_table(samples.numbers(0, 1000), tmp_path / "in.parquet")
    script = f"""if True:
        import os, sys, spanmem.cli
        if os.environ.get("PMI_RANK", "0") == "0":
            sys.argv[1:] = "shuffle {tmp_path}/in.parquet /dev/shm/out --on k --json".split()
            spanmem.cli.main()
    """
    launcher, timeout, copies = (
        (engines.mpiexec, 2, 1) if case == "only rank 0" else (engines.srun, 60, 3)
    )
    env = {"SPANMEM_DEVICE": "cpu", "SPANMEM_STARTUP_TIMEOUT": timeout}
    job = launcher(hosts, ["-c", script], env)
    assert set(job.wait()) == {0}, job.output
    summaries = [json.loads(line) for line in job.output.splitlines() if line.startswith("{")]
    assert [(each["ranks"], each["rows"]) for each in summaries] == [(1, 1000)] * copies


def test_init_while_rank_0_still_keeps_an_ended_process_groups_store(hosts):
    pytest.importorskip("torch")
    script = """if True:
        import os, time, torch.distributed as dist, spanmem as sm
        rank = os.environ["SLURM_PROCID"]
        os.environ.update(RANK=rank, WORLD_SIZE="3", MASTER_ADDR="host0", MASTER_PORT="29511")
        dist.init_process_group("gloo")
        dist.barrier()
        time.sleep(2 * (rank == "0"))
        dist.destroy_process_group()
        with sm.init(device="cpu") as ctx:
            assert sm.all_gather(ctx.rank) == [0, 1, 2]
    """
    job = engines.srun(hosts, ["-c", script])
    assert job.wait() == [0] * 3, job.output
