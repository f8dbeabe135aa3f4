"""One large message through each lane, beside the library or the copy that the lane is built on.

The hosts are the tests' network namespaces.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import spanmem as sm
from benchmarks import lane_ranks
from benchmarks.measure import Absent, Result, device_copy_seconds, installed

GiB = 1 << 30


def mapped(nbytes: int, count: int) -> Result:
    budget = 2 * (count + 2) * nbytes  # with room to keep the results in
    ours, _ = sm.run(lane_ranks.in_flight, nbytes, count, ranks=2, device_memory=budget)
    return Result(ours, "a device copy", device_copy_seconds(count * nbytes))


@contextmanager
def _hosts(count: int) -> Iterator[Any]:
    import pytest

    from tests.hosts import Hosts

    try:
        with tempfile.TemporaryDirectory() as folder, Hosts(folder, count) as hosts:
            yield hosts
    except pytest.skip.Exception as skipped:
        raise Absent(f"what is missing ({skipped})") from None


def _between(lane: str, raw: str, baseline: str, count: int = 2, **settings: Any) -> Result:
    """Two ranks on ``count`` hosts."""
    from tests import engines

    with _hosts(count) as hosts:
        if lane == "tls":
            files = engines.certificates(hosts.folder)
            settings |= {"tls_ca_file": files.ca, "tls_cert": files.cert, "tls_key": files.key}
        argv = ["-m", lane_ranks.__name__, lane, raw, json.dumps(settings, default=str)]
        launcher = engines.mpiexec if raw == "mpi" else engines.srun
        job = launcher(hosts, argv, per_host=2 // count)
        if set(job.wait(600)) != {0}:
            raise RuntimeError(job.output)
        ours, theirs = _seconds(job.output)
    return Result(ours, baseline, theirs)


def ucx() -> Result:
    from tests import engines

    if not installed("distributed_ucxx"):
        raise Absent("distributed-ucxx")
    with (
        _hosts(2) as hosts,
        engines.dask_cluster(hosts, "ucx", worker_args=["--host-memory", "5GiB"]) as cluster,
    ):
        argv = [sys.executable, "-m", lane_ranks.__name__, "ucx", cluster.address, "{}"]
        done = hosts.run(0, argv, timeout=600)
    if done.returncode:
        raise RuntimeError(done.stderr)
    ours, theirs = _seconds(done.stdout)
    return Result(ours, "Dask's UCX comm", theirs)


def _seconds(output: str) -> list[float]:
    (line,) = (line for line in output.splitlines() if line.startswith("seconds "))
    return [float(word) for word in line.split()[1:]]


GPU_CASES = {
    "lane-mapped": partial(mapped, GiB, 16),
    "lane-mapped-4g": partial(mapped, 4 * GiB, 1),
    "lane-mapped-256m": partial(mapped, GiB // 4, 1),
    "lane-nccl": partial(_between, "nccl", "nccl", "NCCL through CuPy", device="cuda"),
}
CPU_CASES = {
    "lane-direct": partial(_between, "direct", "mpi", "mpi4py on one host", 1),
    "lane-ring": partial(_between, "ring", "copies", "two copies in a row", 1, lanes="ring"),
    "lane-mpi": partial(_between, "mpi", "mpi", "mpi4py"),
    "lane-mpi-one-host": partial(
        _between, "mpi", "mpi", "mpi4py", 1, transport="mpi", lanes="none"
    ),
    "lane-tcp": partial(_between, "tcp", "socket", "a socket"),
    "lane-tcp-dask": partial(_between, "tcp", "dask", "Dask's TCP comm"),
    "lane-tls": partial(_between, "tls", "socket", "a TLS socket"),
    "lane-ucx": ucx,
}
