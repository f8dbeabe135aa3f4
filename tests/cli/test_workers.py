"""``spanmem worker`` and ``spanmem config``, and the same under dask-cuda's names."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from distributed import Client, LocalCluster, Security

from tests import watch
from tests.workers import MiB, are_whole, fill, moved, on_worker

pytestmark = pytest.mark.slow

SPANMEM = [sys.executable, "-m", "spanmem"]
ROOT = Path(__file__).parents[2]


@contextmanager
def scheduler(**options):
    with LocalCluster(n_workers=0, dashboard_address=None, **options) as cluster:  # noqa: SIM117
        with Client(cluster) as client:
            yield client


@contextmanager
def running(client, *command, workers=1, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            watch.until(
                lambda: process.poll() is not None or len(client.nthreads()) == workers, "workers"
            )
            assert process.poll() is None
            yield process
        finally:
            process.terminate()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_workers_take_their_flags_and_end_with_the_command(device, tmp_path, ending):
    (tmp_path / "setup.py").write_text(
        "import click\n@click.command()\n@click.option('--colour')\n"
        "def dask_setup(worker, colour):\n    worker.colour = colour\n"
    )
    flags = f"""--device {device} --nworkers 2 --nthreads 3 --name w --device-memory 32MiB
        --device-memory-limit 8MiB --host-memory 16MiB --memory-limit 4GiB --resources A=2
        --local-directory {tmp_path} --pid-file {tmp_path}/pid --scheduler-file {tmp_path}/s.json
        --death-timeout 60 --enable-jit-unspill --dashboard-prefix w --pre-import wave"""
    with scheduler() as client:
        client.write_scheduler_file(tmp_path / "s.json")
        preload = [client.scheduler.address, "--preload", tmp_path / "setup.py", "--colour", "red"]
        with running(client, *SPANMEM, "worker", *flags.split(), *preload, workers=2) as process:
            assert (tmp_path / "pid").read_text() == str(process.pid)
            assert on_worker(client, lambda worker: worker.colour) == "red"
            assert are_whole(client, fill(client, device, 20, resources={"A": 2}))
            config = [*SPANMEM, "config", "--scheduler-file", tmp_path / "s.json"]
            found = json.loads(subprocess.check_output([*config, "--json"]))
            assert (list(found["workers"]), found["nthreads"]) == (["w-0", "w-1"], 6)
            assert (found["memory_limit"], found["host-memory"]) == (4096 * MiB, 16 * MiB)
            assert found["device-memory-limit"] == (8 * MiB if device == "cuda" else None)
            assert found["spill-dir"].startswith(str(tmp_path))
            text = " ".join(subprocess.check_output(config, text=True).split())
            assert "host-memory 16 MiB" in text and "Worker w-1 nthreads 3" in text
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
            sockets = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
            assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}
            process.send_signal(ending)
            assert process.wait() == (-9 if ending == signal.SIGKILL else 0)
            watch.until(lambda: not any(watch.alive(p.pid) for p in family), "the workers to end")
            assert (tmp_path / "pid").exists() == (ending == signal.SIGKILL)


@pytest.mark.parametrize(
    "flags",
    [
        "--host 127.0.0.1 --worker-port {0} --multiprocessing-method forkserver",
        "--interface lo --worker-port {0}:65535 --multiprocessing-method fork --no-dashboard",
        "--listen-address tcp://127.0.0.1:{0} --contact-address tcp://localhost:{0}",
    ],
)
def test_addresses(device, flags):
    port = free_port()
    options = ["--device", device, "--nworkers", 1, *flags.format(port).split()]
    with (
        scheduler() as client,
        running(client, *SPANMEM, "worker", client.scheduler.address, *options),
    ):
        assert [address.rpartition(":")[2] for address in client.nthreads()] == [str(port)]
        assert are_whole(client, fill(client, device, 1))


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_tls(device, tmp_path):
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    make = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -out {cert} -keyout {key}"
    subprocess.run(make.split(), check=True, capture_output=True)
    roles = ("client", "scheduler", "worker")
    files = {
        f"tls_{r}_{part}": path for r in roles for part, path in [("cert", cert), ("key", key)]
    }
    flags = ["--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key]
    options = ["--device", device, "--nworkers", 2, "--device-memory-limit", 1, *flags]
    with scheduler(security=Security(require_encryption=True, tls_ca_file=cert, **files)) as client:
        address = client.scheduler.address
        with running(client, *SPANMEM, "worker", address, *options, workers=2):
            first, second = client.nthreads()
            assert are_whole(client, fill(client, device, 4, workers=[first]), workers=[second])
            found = subprocess.check_output([*SPANMEM, "config", address, "--json", *flags])
            assert json.loads(found)["protocol"] == "tls"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("worker", "no scheduler specified"),
        ("config", "no scheduler specified"),
        ("worker --rmm-pool", "no option --rmm-pool"),
        ("worker --scheduler-file s.json --typo=3", "no option --typo"),
        ("worker 127.0.0.1:1 --device-memory-limit lots", "device_memory_limit: 'lots'"),
        ("worker 127.0.0.1:1 --worker-class no.Such", "No module named 'no'"),
        (f"worker 127.0.0.1:1 --tls-cert {__file__}", "--tls-ca-file"),
        ("worker 127.0.0.1:1 --device cpu --death-timeout 1", "timed out"),
    ],
)
def test_mistakes_end_in_one_line(command, words):
    done = subprocess.run([*SPANMEM, *command.split()], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("spanmem: ")
    assert words in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


@pytest.fixture(scope="module")
def dropin(tmp_path_factory):
    """The environment of a user who has installed it."""
    pytest.importorskip("hatchling")
    site = tmp_path_factory.mktemp("dropin")
    install = f"-m pip install -q --no-index --no-deps --no-build-isolation --target {site}"
    subprocess.run([sys.executable, *install.split(), ROOT / "dropin"], check=True)
    paths = [str(site), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": ":".join(paths), "PATH": f"{site}/bin:{os.environ['PATH']}"}


SPEC = {"cls": "dask_cuda.CUDAWorker", "opts": {"nthreads": 1}}


@pytest.mark.parametrize(
    "command",
    [
        ["dask-cuda-worker", "--preload", "dask_cuda.initialize"],
        [sys.executable, "-m", "dask", "cuda", "worker"],
        [sys.executable, "-m", "dask_cuda.cli"],
        [
            sys.executable,
            "-m",
            "distributed.cli.dask_spec",
            "--spec",
            json.dumps(SPEC),
        ],  # SSHCluster
    ],
)
def test_dask_cudas_commands(dropin, device, command):
    sizes = {"SPANMEM_DEVICE_MEMORY": "16MiB", "SPANMEM_HOST_MEMORY": "16MiB"}
    environment = dropin | sizes | {"SPANMEM_DEVICE": device, "CUDA_VISIBLE_DEVICES": "0"}
    with (
        scheduler() as client,
        running(client, *command, client.scheduler.address, env=environment),
    ):
        assert are_whole(client, fill(client, device, 20, 2 * MiB))
        assert moved(client, "disk-write")
        config = ["dask-cuda-config", client.scheduler.address]
        assert b"16 MiB" in subprocess.check_output(config, env=environment)


def test_dask_cudas_imports(dropin, device):
    code = """
import importlib.metadata, spanmem
from dask.distributed import Client
from dask_cuda import CUDAWorker, LocalCUDACluster, utils
from dask_cuda.initialize import initialize
from dask_cuda.worker_spec import worker_spec

assert importlib.metadata.requires("spanmem-dropin") == [f"spanmem=={spanmem.__version__}"]
assert (CUDAWorker, worker_spec) == (spanmem.CUDAWorker, spanmem.worker_spec)
initialize()
with LocalCUDACluster(n_workers=1, dashboard_address=None) as cluster, Client(cluster) as client:
    print(utils.wait_workers(client, n_gpus=1), utils.get_cluster_configuration(client)["nworkers"])
"""
    environment = dropin | {"SPANMEM_DEVICE": device}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"True 1\n"
