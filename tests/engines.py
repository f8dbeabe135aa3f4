"""Real launchers and clusters on ``tests.hosts``.

A launcher's ``argv`` is what follows ``python``, and its ranks are in the order of the hosts.
"""

import importlib.util
import itertools
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import pytest

from tests.hosts import Hosts
from tests.watch import until

_ports = itertools.count(20000)  # below those that the kernel hands out
_steps = itertools.count()

_AWAIT_WORKERS = """
import sys
from distributed import Client

with Client(sys.argv[1], timeout=60) as client:
    client.wait_for_workers(int(sys.argv[2]))
"""


@dataclass(frozen=True)
class Job:
    hosts: Hosts
    processes: list[subprocess.Popen]

    @property
    def output(self):
        return "".join(map(self.hosts.output, self.processes))

    def wait(self, timeout=120):
        """The launchers' exit codes. A job that is late is killed, and fails the test."""
        deadline = time.monotonic() + timeout
        try:
            return [process.wait(deadline - time.monotonic()) for process in self.processes]
        except subprocess.TimeoutExpired:
            self.kill()
        pytest.fail(f"still running after {timeout} s:\n{self.output}")

    def kill(self):
        """The ranks too."""
        self.hosts.kill(*self.processes)


@dataclass(frozen=True)
class Cluster:
    address: str
    env: dict[str, str]
    job: Job


@dataclass(frozen=True)
class Certificates:
    ca: Path
    cert: Path
    key: Path


def torchrun(hosts, argv, env=None, per_host=1):
    _require("torch")
    agent = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=0"]
    agent += [f"--nnodes={hosts.count}", f"--nproc-per-node={per_host}"]
    agent += [f"--master-addr={hosts.name(0)}", f"--master-port={next(_ports)}"]
    rank = ["--no-python", sys.executable, *argv]
    agents = [hosts.start(i, [*agent, f"--node-rank={i}", *rank], env) for i in range(hosts.count)]
    return Job(hosts, agents)


def find_hydra():
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return shutil.which("mpiexec.hydra", path=path) or pytest.skip("MPICH is not installed")


def mpiexec(hosts, argv, env=None, per_host=1):
    _require("mpi4py")
    hydra = find_hydra()
    names = [hosts.name(i) for i in range(hosts.count)]
    cases = "".join(
        f'    {name}) exec {shlex.join(hosts.command(i, ["sh", "-c"]))} "exec $*";;\n'
        for i, name in enumerate(names)
    )
    ssh = _fresh(hosts, "mpi") / "ssh"
    ssh.write_text(f'#!/bin/sh\n[ "$1" = -x ] && shift\nto=$1\nshift\ncase $to in\n{cases}esac\n')
    ssh.chmod(0o755)
    command = [hydra, "-launcher", "ssh", "-launcher-exec", ssh, "-hosts", ",".join(names)]
    command += ["-ppn", per_host, "-n", hosts.count * per_host, sys.executable, *argv]
    return Job(hosts, [hosts.start(None, command, env)])


def srun(hosts, argv, env=None, per_host=1):
    """Not Slurm but the variables of one of its steps. When a rank fails, the others run on."""
    nodes, tasks = hosts.count, hosts.count * per_host
    step = {"JOB_ID": os.getpid(), "STEP_ID": next(_steps), "NTASKS": tasks, "NNODES": nodes}
    step |= {"STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": nodes}
    step["STEP_TASKS_PER_NODE"] = f"{per_host}(x{nodes})" if nodes > 1 else per_host
    step["STEP_NODELIST"] = f"host[0-{nodes - 1}]" if nodes > 1 else hosts.name(0)
    processes = []
    for rank in range(tasks):
        node, local = divmod(rank, per_host)
        task = step | {"PROCID": rank, "LOCALID": local, "NODEID": node}
        variables = {f"SLURM_{name}": value for name, value in task.items()}
        processes.append(hosts.start(node, [sys.executable, *argv], variables | (env or {})))
    return Job(hosts, processes)


def drive(hosts, cluster, function, *args):
    """Call a function in a new process on host 0, from which it can reach a cluster."""
    (path := _fresh(hosts, "call") / "pickle").write_bytes(cloudpickle.dumps((function, args)))
    code = "import pickle, sys; f, args = pickle.load(open(sys.argv[1], 'rb')); f(*args)"
    done = hosts.run(0, [sys.executable, "-c", code, path], cluster.env, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr


def certificates(folder):
    """A new authority, and one certificate from it for clients and servers, naming no host."""
    openssl = shutil.which("openssl") or pytest.skip("openssl is not installed")
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "openssl.cnf").write_text("[req]\ndistinguished_name = req\n")
    new = "req -x509 -config openssl.cnf -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for options in (
        "-subj /CN=authority -out ca.pem -keyout ca.key -addext keyUsage=critical,keyCertSign "
        "-addext basicConstraints=critical,CA:TRUE -addext subjectKeyIdentifier=hash",
        "-subj /CN=member -out cert.pem -keyout cert.key -CA ca.pem -CAkey ca.key "
        "-addext basicConstraints=CA:FALSE -addext authorityKeyIdentifier=keyid",
    ):
        command = [openssl, *new.split(), *options.split()]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return Certificates(folder / "ca.pem", folder / "cert.pem", folder / "cert.key")


@contextmanager
def dask_cluster(hosts, protocol="tcp", device="cpu", worker_args=(), env=None):
    """On each host one worker, which has that host's name. The scheduler is on host 0, where
    clients should run too, because UCX cannot use the hub's bridge.
    """
    folder, port, settings = _fresh(hosts, "dask"), next(_ports), {}
    address = f"{protocol}://{hosts.address(0)}:{port}"
    if protocol == "ucx":
        _require("distributed_ucxx")
    if protocol == "tls":
        files = certificates(folder)
        settings = {"REQUIRE_ENCRYPTION": True, "TLS__CA_FILE": files.ca}
        for role in ("SCHEDULER", "WORKER", "CLIENT"):
            settings |= {f"TLS__{role}__CERT": files.cert, f"TLS__{role}__KEY": files.key}
    settings = {f"DASK_DISTRIBUTED__COMM__{name}": str(value) for name, value in settings.items()}
    env = {"DASK_TEMPORARY_DIRECTORY": folder} | settings | (env or {})

    scheduler = [sys.executable, "-m", "dask", "scheduler", "--no-dashboard", "--port", port]
    scheduler += ["--protocol", protocol, "--host", hosts.address(0)]
    scheduler += ["--dashboard-address", "127.0.0.1:0"]  # it serves HTTP even with no dashboard
    worker = [sys.executable, "-m", "spanmem", "worker", address, "--no-dashboard"]
    worker += ["--device", device, "--nworkers", 1]
    job = Job(hosts, [hosts.start(0, scheduler, env)])
    try:
        for i in range(hosts.count):
            command = [*worker, "--name", hosts.name(i), *worker_args]
            job.processes.append(hosts.start(i, command, env))
        waiter = hosts.start(0, [sys.executable, "-c", _AWAIT_WORKERS, address, hosts.count], env)
        job.processes.append(waiter)
        _await(job, [waiter])
        job.processes.remove(waiter)
        yield Cluster(address, settings, job)
    finally:
        job.kill()


@contextmanager
def ray_cluster(hosts, gpus=0):
    """The head is on host 0, where drivers must run too. Each node has one CPU."""
    _require("ray")
    # Without this file the head asks the clouds' metadata services where it is, statistics or not.
    (hosts.home / "ray_bootstrap_config.yaml").write_text("{}\n")
    port = next(_ports)
    address = f"{hosts.address(0)}:{port}"
    env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    env["RAY_TMPDIR"] = f"/dev/shm/{port}"  # short enough for sockets, and gone with the hosts
    env["RAY_worker_niceness"] = "0"  # or the tests that run beside this one starve its ranks
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
    start += ["--num-cpus=1", f"--num-gpus={gpus}", f"--object-store-memory={75 << 20}"]
    start += ["--min-worker-port=0", "--max-worker-port=0"]
    head = ["--head", f"--port={port}", "--include-dashboard=false", "--no-monitor"]
    job = Job(hosts, [])
    try:
        for i in range(hosts.count):
            role = [f"--address={address}"] if i else head
            command = [*start, *role, f"--node-ip-address={hosts.address(i)}"]
            job.processes.append(hosts.start(i, command, env))
        _await(job, job.processes)
        yield Cluster(address, env | {"RAY_ADDRESS": address}, job)
    finally:
        job.kill()


def _require(module):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{module} is not installed")


def _fresh(hosts, prefix):
    return Path(tempfile.mkdtemp(prefix=prefix, dir=hosts.folder))


def _await(job, processes):
    """Until these have succeeded, unless any of the job's fails first."""

    def done():
        finished = all(process.poll() is not None for process in processes)
        assert not any(process.poll() for process in job.processes), "a member failed"
        return finished

    try:
        until(done, "the cluster to start")
    except AssertionError as error:
        error.add_note(job.output)
        raise
