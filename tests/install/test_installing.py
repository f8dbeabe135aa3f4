"""Installs spanmem as a new user would, with each extra alone."""

import sys
import tomllib
import zipfile
from contextlib import contextmanager

import pytest

from spanmem.device.discovery import cuda_major, visible_devices
from tests import engines
from tests.docs import pages, shop
from tests.docs.pages import ROOT
from tests.hosts import Hosts
from tests.install.user import TORCH, TRIALS

pytestmark = pytest.mark.slow

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
exhaustive = pytest.mark.exhaustive


@contextmanager
def on_hosts(user, count):
    """Engines listen on every address, so they get their own network; and the user's Python."""
    with Hosts(user.home / "hosts", count) as hosts, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", str(user.venv / "bin" / "python"))
        patch.delenv("PYTHONPATH", raising=False)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield hosts


def use_mpi(request, user):
    user.install("mpich")  # a site has its own
    with on_hosts(user, 2) as hosts:
        job = engines.mpiexec(hosts, [TRIALS, "mpi"])
        assert job.wait() == [0] and job.output.count("mpi works") == 2, job.output


def use_ray(request, user):
    user.run("ray", "--version")  # so that it is not compiled against its timeouts
    with on_hosts(user, 1) as hosts, engines.ray_cluster(hosts) as cluster:
        done = hosts.run(0, [sys.executable, TRIALS, "ray"], cluster.env)
        assert "ray works" in done.stdout, done.stderr


def use_demo(request, user):
    assert "Checked against pyarrow" in user.run("spanmem", "demo", "--scale", "0.05")


def use_docs(request, user):
    user.run("mkdocs", "build", "--strict", cwd=(clone := request.getfixturevalue("clone")))
    assert "read_parquet" in (clone / "build/site/reference/tables.html").read_text()


def use_dev(request, user):
    """Collecting imports whatever the tests need."""
    clone = request.getfixturevalue("clone")
    assert " passed" in user.run("pytest", "-k", "test_config", cwd=clone)


def trial(*arguments):
    return lambda request, user: user.attempt(*arguments)


USES = {
    "cuda12": trial("kernels", "12"),
    "cuda13": trial("kernels", "13"),
    "nccl12": trial("nccl"),
    "nccl13": trial("nccl"),
    "mpi": use_mpi,
    "polars": trial("polars"),
    "ray": use_ray,
    "torch": trial("torch"),
    "pyg": trial("pyg"),
    "demo": use_demo,
    "docs": use_docs,
    "dev": use_dev,
}


@pytest.fixture(params=["wheel", "git"])
def origin(request):
    """Gives the requirement for a distribution. git has only what is committed."""
    if request.param == "wheel":
        urls = {name: path.as_uri() for name, path in request.getfixturevalue("wheels").items()}
    else:
        url = "git+" + ROOT.as_uri().replace("//", "//localhost", 1)  # an older pip needs a host
        urls = {"spanmem": url, "spanmem-dropin": f"{url}#subdirectory=dropin"}
    return lambda name, extra=None: f"{name}{f'[{extra}]' if extra else ''} @ {urls[name]}"


def do_the_main_job(user, on_gpu=False):
    """The README's command and its first program."""
    if not on_gpu:
        user.env["CUDA_VISIBLE_DEVICES"] = ""
    shop.stock(user.home)
    _, commands = pages.find("README.md", "spanmem doctor").text.split("\n", 1)
    assert "ranks shuffled a table" in user.shell(commands)
    shop.check_shuffled(user.home / "out")
    (user.home / "job.py").write_text(pages.find("README.md", 'write_parquet("report")').text)
    user.run("python", "job.py")
    shop.check_report(user.home)


def test_the_wheel_has_every_source_and_needs_no_other_spanmem(wheels):
    files = [path for path in (ROOT / "src" / "spanmem").rglob("*") if path.is_file()]
    wanted = {str(p.relative_to(ROOT / "src")) for p in files if "__pycache__" not in p.parts}
    with zipfile.ZipFile(wheels["spanmem"]) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
        (metadata,) = [name for name in wheel.namelist() if name.endswith("/METADATA")]
        assert b"Requires-Dist: spanmem" not in wheel.read(metadata)


def test_every_extra_has_a_use():
    assert USES.keys() == EXTRAS.keys()


@exhaustive
def test_with_no_extra(user, origin):
    user.install(requirement := origin("spanmem"))
    if "git+" not in requirement:  # so that one user starts from nothing
        user.borrow_kernels()
    do_the_main_job(user)
    user.attempt("bare")


@exhaustive
@pytest.mark.parametrize("extra", EXTRAS)
def test_with_one_extra(request, user, origin, extra):
    if extra in ("torch", "pyg"):
        user.install(TORCH)
    user.install(origin("spanmem", extra))
    user.borrow_kernels()
    do_the_main_job(user, on_gpu=bool(visible_devices()) and extra == f"cuda{cuda_major()}")
    USES[extra](request, user)


@exhaustive
def test_with_the_drop_in(user, origin):
    user.install(origin("spanmem"), origin("spanmem-dropin"))
    user.borrow_kernels()
    do_the_main_job(user)
    user.attempt("stores")
    user.attempt("dask_cuda")
    for command in ["dask-cuda-worker"], ["dask-cuda-config"], ["dask", "cuda", "worker"]:
        assert "--scheduler-file" in user.run(*command, "--help")
    user.install(TORCH)
    user.attempt("pylibwholegraph")
