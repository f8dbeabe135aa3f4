"""The pages on Dask and on other machines. What listens on every address runs in ``hosts``."""

import inspect
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.cli import worker
from tests import engines
from tests.docs import pages, shop
from tests.docs.snippet import only_checks, shows
from tests.watch import until
from tests.workers import needs

pytestmark = pytest.mark.slow

exhaustive = pytest.mark.exhaustive
SMALL = {"SPANMEM_DEVICE_MEMORY": "64MiB", "SPANMEM_HOST_MEMORY": "64MiB"}


def job_text():
    return "import spanmem as sm\n" + pages.find("docs/machines.md", "def job(ctx)").text


@shows("README.md", "LocalCUDACluster()")
def test_a_cluster(snippet):
    with snippet.run().cluster as cluster, cluster.get_client() as client:
        assert client.submit(abs, -1).result() == 1


@exhaustive
@shows("dask.md", "map_blocks(cupy.asarray)")
def test_a_sum(snippet, device):
    small = {"import cupy": "import numpy as cupy", "32768": 64, "4096": 32}
    total = snippet.swap(small if device == "cpu" else {}).script()
    assert float(total) == 2 * (64 if device == "cpu" else 32768) ** 2


@exhaustive
@needs("torch_geometric")
@shows("pipeline.md", "spanmem demo --full")
def test_the_whole_pipeline(snippet):
    """tests/test_pipeline.py runs the first line, at a smaller size."""
    output = snippet.swap({snippet.lines[0]: "", "8GiB": "128MiB"}).shell()
    assert "checked: " in output


@needs("pandas")
@shows("dask-dataframes.md", "spanmem.dask.merge(")
def test_dataframes(snippet):
    import dask

    for name, columns in {"orders": {"total": [3, 4]}, "users": {"age": [5, 6]}}.items():
        Path(name).mkdir()
        pq.write_table(pa.table({"user_id": [1, 2], **columns}), f"{name}/0.parquet")
    with dask.config.set(scheduler="sync"):
        assert snippet.run().shown[-1] == 7
    assert pq.read_table("by-user")["user_id"].to_pylist() == [1, 2]


@needs("pandas")
@shows("dask-dataframes.md", "to_dataset(session")
def test_to_and_from_a_session(snippet, client):
    import dask.dataframe as dd

    import spanmem.dask

    orders = dd.from_dict({"total": [3, 1, 2]}, npartitions=2)
    result = snippet.run(spanmem=spanmem, client=client, orders=orders).result
    assert result.compute()["total"].tolist() == [1, 2, 3]


@shows("machines.md", "def job(ctx)")
def test_the_job(snippet, pair):
    assert pair.run(snippet.run().job) == [1, 1]


@shows("machines.md", "distributed.Client(")
def test_on_dask(snippet, client):
    import distributed

    here = snippet.swap({"tcp://scheduler:8786": client.scheduler.address})
    names = here.run(distributed=distributed, job=lambda ctx: ctx.size)
    names.client.close()
    assert names.results == [1]


@shows("machines.md", "# script.py")
def test_the_script_alone(snippet, capsys):
    snippet.run(job=lambda ctx: ctx.size)
    assert capsys.readouterr().out == "1\n"


@exhaustive
@needs("torch")
@needs("mpi4py")
@shows("machines.md", "torchrun --nnodes")
def test_launchers(snippet, hosts):
    """The last line needs Slurm. The tests across hosts set its variables."""
    Path("script.py").write_text(job_text() + pages.find("docs/machines.md", "# script.py").text)
    torchrun, mpiexec, srun = snippet.swap({"-node 8": "-node 1", "-ppn 8": "-ppn 1"}).lines
    lines = [torchrun, torchrun.replace("--node-rank 0", "--node-rank 1")]
    job = engines.Job(hosts, [hosts.start(i, shlex.split(lines[i]), SMALL) for i in range(2)])
    assert job.wait() == [0, 0] and job.output.splitlines().count("1") == 2, job.output
    engines.find_hydra()  # the line has MPICH's options
    job = engines.Job(
        hosts, [hosts.start(0, shlex.split(mpiexec), SMALL | {"HYDRA_LAUNCHER": "fork"})]
    )
    assert job.wait() == [0] and job.output.count("1") == 2, job.output
    assert srun.endswith(" python script.py")


@exhaustive
@shows("machines.md", "spanmem.ray.run(")
def test_on_ray(snippet, hosts, device):
    program = "\n".join(
        ["import ray", job_text(), *snippet.swap({"16": 2}).lines, "print(results)"]
    )
    with engines.ray_cluster(hosts, gpus=int(device == "cuda")) as cluster:
        done = hosts.run(0, [sys.executable, "-c", program], cluster.env | SMALL)
    assert "[1, 1]" in done.stdout, done.stderr


@shows("machines.md", "--scheduler tcp://")
def test_the_shuffle_command_on_dask(snippet, client):
    """The second line needs Slurm."""
    pq.write_table(table := pa.table({"key": range(100)}), "in")
    here = {"/data": snippet.folder, "tcp://scheduler:8786": client.scheduler.address}
    snippet.swap(here | {"srun": "# srun"}).shell()
    shop.check_shuffled(Path("out"), table, "key")


def start_scheduler_and_worker(hosts, lines, worker_host):
    job = engines.Job(hosts, [hosts.start(0, shlex.split(lines[0]))])
    job.processes.append(hosts.start(worker_host, shlex.split(lines[1])))
    until(lambda: "Register worker" in job.output, "the worker")


@exhaustive
@shows("dask.md", "spanmem config")
def test_one_machine(snippet, hosts):
    start_scheduler_and_worker(hosts, snippet.lines, 0)
    done = hosts.run(0, shlex.split(snippet.lines[2]))
    assert done.returncode == 0 and "host-memory" in done.stdout, done.stderr


@exhaustive
@shows("dask.md", "--protocol tls")
def test_tls(snippet, hosts):
    files = engines.certificates(snippet.folder)
    for role in ("scheduler", "worker"):
        shutil.copy(files.cert, f"{role}.pem")
        shutil.copy(files.key, f"{role}.key")
    start_scheduler_and_worker(hosts, snippet.swap({"head": hosts.name(0)}).lines, 1)
    flags = shlex.split(snippet.swap({"head": hosts.name(0), "m worker": "m config"}).lines[1])
    assert "tls" in hosts.run(2, flags).stdout


@only_checks("dask.md", "SSHCluster(", because="it needs hosts that run sshd")
def test_ssh(block, monkeypatch):
    import distributed

    signature = inspect.signature(distributed.SSHCluster)
    monkeypatch.setattr(distributed, "SSHCluster", signature.bind)
    monkeypatch.setattr(distributed, "Client", lambda cluster: cluster.arguments)
    exec(block.text, names := {})
    assert distributed.utils.import_term(names["client"]["worker_class"]) is sm.CUDAWorker
    assert (
        names["client"]["worker_options"].keys()
        <= inspect.signature(sm.CUDAWorker).parameters.keys()
    )


@only_checks("dask.md", "#SBATCH", because="it needs Slurm; test_pages.py finds its flags")
def test_slurm(block):
    assert subprocess.run(["bash", "-n"], input=block.text, text=True).returncode == 0


@only_checks("dask.md", "kind: Deployment", because="it needs Kubernetes")
def test_kubernetes(block):
    import yaml

    spec = yaml.safe_load(block.text)["spec"]
    pod = spec["template"]
    (container,) = pod["spec"]["containers"]
    assert spec["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert container["command"][:2] == ["spanmem", "worker"]
    given = worker.command.make_context("worker", container["command"][2:]).params
    assert given["local_directory"] == container["volumeMounts"][0]["mountPath"]
    assert (given["device"], given["preload_argv"]) == ("cuda", [])
