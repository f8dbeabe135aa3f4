"""Each transport against the one contract."""

import subprocess
import sys

import pytest

from tests import engines
from tests.comm import contract
from tests.hosts import ROOT, Hosts
from tests.workers import needs

pytestmark = pytest.mark.slow


def assert_passed(output):
    for function, _ in contract.CLAUSES:
        for rank in (0, 1):
            assert f"rank {rank} passed {function.__name__}" in output, output


@pytest.mark.parametrize(
    "kind", ["unix", "tcp", "tls", "tcp://"], ids=lambda k: k.replace("://", "-dask")
)
def test_on_loopback(kind, tmp_path, monkeypatch):
    if kind == "tls":
        files = engines.certificates(tmp_path)
        for name, path in {"CA_FILE": files.ca, "CERT": files.cert, "KEY": files.key}.items():
            monkeypatch.setenv(f"SPANMEM_TLS_{name}", str(path))
    ranks = []
    with (tmp_path / "output").open("ab") as output:
        for rank in "01":
            monkeypatch.setenv("PMI_RANK", rank)
            command = [sys.executable, "-m", contract.__name__, kind, tmp_path]
            ranks.append(subprocess.Popen(command, stdout=output, stderr=output, cwd=ROOT))
    for rank in ranks:
        rank.wait()
    assert_passed((tmp_path / "output").read_text())


@pytest.mark.parametrize("kind", ["mpi", pytest.param("ucx://", marks=needs("distributed_ucxx"))])
def test_between_hosts(kind, tmp_path):
    with Hosts(tmp_path, count=2) as hosts:
        argv = ["-m", contract.__name__, kind, tmp_path]
        if kind == "mpi":
            job = engines.mpiexec(hosts, argv)
        else:
            ranks = [hosts.start(i, [sys.executable, *argv], {"PMI_RANK": i}) for i in (0, 1)]
            job = engines.Job(hosts, ranks)
        job.wait()
        assert_passed(job.output)
