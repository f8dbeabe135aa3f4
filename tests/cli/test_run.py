import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from spanmem.cli.run import plan
from spanmem.device import host, numa
from spanmem.launch.launchers.script_output import LONGEST_LINE
from tests.watch import alive, until

LAUNCHER = """
from spanmem.cli import main
from spanmem.device import numa
from spanmem.launch.launchers import scripts
scripts.FAILURE_GRACE_SECONDS = scripts.SIGNAL_GRACE_SECONDS = {grace}
{patch}
main()
"""
PRELUDE = """
import json, os, signal, subprocess, sys
rank = int(os.environ["SPANMEM_RUN_RANK"])
def say(*values): os.write(1, json.dumps(values).encode() + b"\\n")
def helper(**options): return subprocess.Popen(["sleep", "600"], **options).pid
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(script, *words, grace=600, patch="", **options):
        (tmp_path / "s.py").write_text(PRELUDE + script)
        line = [sys.executable, "-c", LAUNCHER.format(grace=grace, patch=patch), "run", *words]
        environment = os.environ | {"SPANMEM_DEVICE": "cpu", "LOCAL_RANK": "5"}
        options = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | options
        started.append(subprocess.Popen(line, cwd=tmp_path, env=environment, **options))
        return started[-1]

    yield start
    for launcher in started:
        launcher.kill()
        launcher.wait()


def hear(launcher, lines):
    return sorted(json.loads(launcher.stdout.readline()) for _ in range(lines))


def assert_gone(heard):
    until(lambda: not any(alive(pid) for pids in heard for pid in pids), "the processes to end")


@pytest.mark.parametrize("script", [["s.py"], ["-m", "s"]])
def test_what_a_rank_gets(start, script):
    arguments = ["-n", "9", "--", "--help", "a b", "-m"]
    options = ["-n", "2", "-x", "A=b=c", "-x", "MASTER_ADDR=localhost", "-x", "SPANMEM_RUN_SIZE=7"]
    code = "say(rank, sys.argv[1:], sys.stdin.read(), {n: v[:99] for n, v in os.environ.items()})"
    launcher = start(code, "--tag-output", *options, *script, *arguments)
    out, err = launcher.communicate(b"typed")
    assert (launcher.returncode, err) == (0, b"")
    heard = sorted(json.loads(line[4:]) for line in out.splitlines())
    assert [said[:3] for said in heard] == [[0, arguments, "typed"], [1, arguments, ""]]
    first, second = (said[3] for said in heard)
    assert second == first | {"RANK": "1", "SPANMEM_RUN_RANK": "1"}
    expected = {"A": "b=c", "MASTER_ADDR": "localhost", "RANK": "0", "PYTHONUNBUFFERED": "1"}
    expected |= dict.fromkeys(["SPANMEM_RUN_SIZE", "WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2")
    assert first.items() >= expected.items() and "LOCAL_RANK" not in first
    assert int(first["SPANMEM_RUN_ID"], 16) and int(first["MASTER_PORT"])


def test_rank_0_reads_the_terminal(start):
    ours, theirs = pty.openpty()
    patch = f"import os; os.setsid(); os.open({os.ttyname(theirs)!r}, os.O_RDWR)"
    launcher = start("say(input())", sys.executable, "s.py", stdin=theirs, patch=patch)
    os.write(ours, b"typed\n")
    assert launcher.communicate() == (b'["typed"]\n', b"")
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        (["gone.py"], {}, "no script 'gone.py'; give its path"),
        (["gone"], {}, "no program 'gone'; give its path"),
        (["gone.x"], {"module": True}, "no module 'gone.x'; install it"),
        *((["true"], {"size": n}, f"-n must be from 1 to 1,024, not {n:,}") for n in (0, 1025)),
        (["true"], {"exports": ["A"]}, "-x 'A' sets nothing; write -x A=VALUE"),
        (["true"], {"gpus": "0,7", "exports": ["SPANMEM_DEVICE="]}, "-g names '7'.*GPU-aa"),
        (["true"], {"bind_to": ["cpu", "none"]}, "none contradicts --bind-to cpu"),
    ],
)
def test_mistakes_are_named(three_gpus, words, options, message):
    with pytest.raises((ValueError, OSError), match=message):
        plan(words, **options)


def test_ranks_take_the_gpus_in_turn(three_gpus, monkeypatch):
    def visible(**options):
        return [r.environment.get("CUDA_VISIBLE_DEVICES") for r in plan(["true"], **options)]

    monkeypatch.delenv("SPANMEM_DEVICE", raising=False)
    assert len(visible()) == 5
    assert visible(gpus="1,0", size=3) == ["GPU-bb,GPU-aa", "GPU-aa,GPU-bb", "GPU-bb,GPU-aa"]
    assert visible(exports=["CUDA_VISIBLE_DEVICES=0,1"]) == ["GPU-aa,GPU-bb", "GPU-bb,GPU-aa"]
    assert (visible(gpus=""), visible(exports=["SPANMEM_DEVICE=cpu"])) == ([""], [None])


def test_only_a_rank_with_a_gpu_is_bound_by_default(three_gpus, monkeypatch):
    monkeypatch.delenv("SPANMEM_DEVICE", raising=False)
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    monkeypatch.setenv("NCCL_IB_HCA", "mine")
    monkeypatch.setattr(numa, "infiniband_ports", lambda nodes, root: ("mlx5_0:1",))
    (rank,) = plan(["true"], gpus="0")
    assert rank.binding.cpus == host.cpus_near(frozenset({1, 2, 64}))
    assert rank.environment.items() >= {("UCX_NET_DEVICES", "mlx5_0:1"), ("NCCL_IB_HCA", "mine")}
    for (rank,) in plan(["true"], gpus="0", bind_to=["none"]), plan(["true"], gpus=""):
        assert rank.binding == numa.NumaBinding()


def test_a_refused_binding_is_a_warning_and_the_rest_holds(start):
    patch, options = "numa.numa_nodes = lambda *_: [1000]", ["-n", "2", "--bind-to", "all"]
    launcher = start("say(rank, *sorted(os.sched_getaffinity(0)))", *options, "s.py", patch=patch)
    shares = [sorted(numa.share_of(os.sched_getaffinity(0), rank, 2)) for rank in range(2)]
    assert [cpus for _, *cpus in hear(launcher, 2)] == shares
    assert (launcher.stderr.read().count(b"not be bound to the memory"), launcher.wait()) == (2, 0)


def test_tagged_lines_are_whole_though_a_daemon_holds_the_pipes(start, tmp_path):
    script = """
open(f"daemon{rank}", "w").write(str(helper(start_new_session=True)))
for _ in range(200): os.write(1, b"%d" % rank * 1000 + b"\\xff")
os.write(1, b"\\n\\nlast"); os.write(2, b"error\\n")
"""
    out, err = start(script, "-n", "3", "--tag-output", "s.py").communicate()
    for rank in range(3):
        os.kill(int((tmp_path / f"daemon{rank}").read_text()), signal.SIGKILL)
    lines = [(r, x) for r in range(3) for x in ((b"%d" % r * 1000 + b"\xff") * 200, b"", b"last")]
    assert sorted(out.splitlines(True)) == sorted(b"[%d] %s\n" % line for line in lines)
    assert sorted(err.splitlines()) == [b"[0] error", b"[1] error", b"[2] error"]


def test_an_endless_line_comes_in_pieces_until_the_reader_leaves(start):
    launcher = start("", "--tag-output", "cat", "/dev/zero")
    assert launcher.stdout.readline(3 * LONGEST_LINE).replace(b"\0", b"") == b"[0] \n"
    launcher.stdout.close()
    assert launcher.wait() == 128 + signal.SIGPIPE


def test_lost_output_is_a_failure(start):
    with open("/dev/full", "wb") as full:
        launcher = start("say()", "--tag-output", "s.py", stdout=full)
    assert b"output is lost: No space" in launcher.stderr.read() and launcher.wait() == 1


def test_the_others_may_end_by_themselves_after_a_failure(start):
    launcher = start("sys.exit(3 if rank else int(input()))", "-n", "2", "s.py")
    assert launcher.stderr.readline() == b"spanmem: rank 1 exited with code 3\n"
    assert b"rank 0 exited with code 4" in launcher.communicate(b"4\n")[1] and launcher.wait() == 3


def test_what_outstays_a_failure_is_killed(start):
    script = "say(rank, os.getpid(), helper(), helper(start_new_session=rank)); signal.pause()"
    launcher = start(script, "-n", "2", "s.py", grace=0.05)
    first, second = (pids for _, *pids in hear(launcher, 2))
    os.kill(second[0], signal.SIGSTOP)
    os.kill(first[0], signal.SIGKILL)
    assert launcher.wait() == 128 + signal.SIGKILL
    assert_gone([first, second])
    assert launcher.stderr.read().decode().splitlines() == [
        "spanmem: rank 0 was killed by signal 9 (Killed)",
        "spanmem: killing rank 1, still there after 0.05 s",
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_passed_on(start, number):
    script = f"""
signal.pthread_sigmask(signal.SIG_BLOCK, [{number}])  # the helper inherits this
say(os.getpid(), helper())
say(signal.sigwait([{number}]))
"""
    launcher = start(script, "-n", "2", "s.py")
    pids = hear(launcher, 2)
    launcher.send_signal(number)
    assert (hear(launcher, 2), launcher.wait()) == ([[number]] * 2, 128 + number)
    assert_gone(pids)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_deaf_ranks_end_with_the_launcher(start, number):
    script = "signal.signal(signal.SIGTERM, signal.SIG_IGN); say(os.getpid()); signal.pause()"
    launcher = start(script, "-n", "2", "s.py", grace=0.05)
    pids = hear(launcher, 2)
    launcher.send_signal(number)
    assert_gone(pids)
