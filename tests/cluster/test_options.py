"""What is decided in the caller. NVML is faked for layouts that no test machine has."""

import asyncio
import importlib.util
import inspect
import os

import psutil
import pytest
from distributed import Nanny, Worker
from distributed.system import MEMORY_LIMIT

import spanmem as sm
from spanmem.cluster import devices, options
from spanmem.cluster.ucx import UcxTransports
from spanmem.cluster.worker.config import WorkerBudgets
from spanmem.device import host

GiB = 1 << 30


def configs(**given):
    return {
        name: spec["options"]["worker_config"] for name, spec in sm.worker_spec(**given).items()
    }


def environments(**given):
    specs = sm.worker_spec(**given).items()
    return {name: spec["options"]["env"]["CUDA_VISIBLE_DEVICES"] for name, spec in specs}


@pytest.fixture
def with_packages(monkeypatch):
    monkeypatch.setattr(options, "require", lambda *_: None)


@pytest.mark.parametrize(
    ("visible", "n_workers", "wanted"),
    [
        ("0,1", None, {0: "0,1", 1: "1,0"}),
        ([1, 0], 1, {1: "1,0"}),
        (1, None, {1: "1"}),
        ("1,0", 5, {1: "1,0", 0: "0,1", "1-1": "1,0", "0-1": "0,1", "1-2": "1,0"}),
        ("0,0", None, {0: "0", "0-1": "0"}),
        (["GPU-bb", 0], None, {"GPU-bb": "GPU-bb,GPU-aa", "GPU-aa": "GPU-aa,GPU-bb"}),
        (
            "0,MIG-2,MIG-3",
            None,
            {"GPU-aa": "GPU-aa", "MIG-2": "MIG-2,MIG-3", "MIG-3": "MIG-3,MIG-2"},
        ),
    ],
)
def test_each_worker_sees_its_own_gpu_first(three_gpus, visible, n_workers, wanted):
    assert environments(CUDA_VISIBLE_DEVICES=visible, n_workers=n_workers) == wanted


def test_the_environment_chooses_unless_the_argument_does(three_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert environments() == {1: "1"}
    assert environments(CUDA_VISIBLE_DEVICES="0", env={"A": "b"}) == {0: "0"}


def test_each_gpu_and_slice_gives_its_own_budget(three_gpus):
    budgets = {name: config.budgets for name, config in configs().items()}
    sizes = {"GPU-aa": 80, "GPU-bb": 40, "MIG-0": 10, "MIG-2": 10, "MIG-3": 10}
    assert budgets == {
        name: WorkerBudgets(9 * n * GiB // 10, 8 * n * GiB // 10) for name, n in sizes.items()
    }
    assert list(configs(CUDA_VISIBLE_DEVICES="2")) == ["MIG-0", "MIG-2", "MIG-3"]


@pytest.mark.parametrize(
    ("given", "budget", "limit"),
    [
        ({"n_workers": 4}, 9 * GiB, 8 * GiB),
        ({"n_workers": 4, "device_memory": "5GiB"}, 5 * GiB, 4 * GiB),
        ({"device_memory": 0.5, "device_memory_limit": "10GB"}, 20 * GiB, 10**10),
        ({"device_memory_limit": "0.25"}, 36 * GiB, 10 * GiB),
        ({"device_memory_limit": 1}, 36 * GiB, 1),
        ({"device_memory_limit": 1.0}, 36 * GiB, 40 * GiB),
        ({"device_memory_limit": 1e10 / 3}, 36 * GiB, 3_333_333_333),
        ({"device_memory_limit": "auto"}, 36 * GiB, 40 * GiB),
        *(({"device_memory_limit": off}, 36 * GiB, None) for off in (0, 0.0, "0", "0 GB", None)),
        ({"rmm_pool_size": "38GiB"}, 38 * GiB, 32 * GiB),
        ({"rmm_pool_size": "1GiB", "rmm_maximum_pool_size": 10 * GiB + 255}, 10 * GiB, 8 * GiB),
    ],
)
def test_sizes(three_gpus, with_packages, given, budget, limit):
    assert configs(CUDA_VISIBLE_DEVICES="1", **given)[1].budgets == WorkerBudgets(budget, limit)


def test_the_host_is_divided_too(three_gpus, with_packages):
    budget = configs(rmm_managed_memory=True)["GPU-aa"].budgets.device_budget
    assert budget == 72 * GiB + host.memory_bytes() // 5
    assert {s["options"]["memory_limit"] for s in sm.worker_spec().values()} == {MEMORY_LIMIT // 5}
    assert sm.worker_spec(memory_limit=0)["GPU-aa"]["options"]["memory_limit"] is None


@pytest.mark.parametrize("given", [",".join, list, iter])
def test_a_list_of_names_may_be_text_or_any_iterable(given):
    assert configs(device="cpu", pre_import=given(["os", " json"]))[0].pre_import == ("os", "json")


def in_a_loop(**given):
    async def make():
        given["nthreads"] = given.pop("threads_per_worker", 1)
        sm.CUDAWorker(**{"scheduler": "127.0.0.1:1"} | given)

    asyncio.run(make())


@pytest.mark.parametrize("start", [sm.LocalCUDACluster, sm.worker_spec, in_a_loop])
@pytest.mark.parametrize(
    ("given", "kind", "words"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,7"}, ValueError, "'7'.*there are 0 .GPU-aa"),
        ({"CUDA_VISIBLE_DEVICES": ["GPU-zz"]}, sm.DeviceUnusable, "'GPU-zz'"),
        ({"CUDA_VISIBLE_DEVICES": "0", "device": "cpu"}, ValueError, "drop one"),
        ({"device": "tpu"}, ValueError, "choose 'auto'"),
        ({"n_workers": 0}, ValueError, "n_workers must be at least 1"),
        ({"n_workers": 100}, ValueError, "start fewer workers"),
        ({"threads_per_worker": 0}, ValueError, "threads.* must be at least 1"),
        ({"memory_limit": "lots"}, ValueError, "memory_limit: 'lots'"),
        ({"memory_limit": "10MB"}, ValueError, "set host_memory"),
        ({"memory_limit": True}, ValueError, "memory_limit: True"),
        ({"memory_limit": -5}, ValueError, "memory_limit: -5"),
        ({"memory_limit": "1GB", "host_memory": "2GB"}, ValueError, "above memory_limit"),
        ({"device_memory_limit": -1}, ValueError, "device_memory_limit: -1"),
        ({"device_memory_limit": float("inf")}, ValueError, "device_memory_limit: "),
        ({"device_memory_limit": True}, TypeError, "device_memory_limit: True"),
        ({"device_memory_limit": "2GB", "device_memory": "1GB"}, ValueError, "lower it or leave"),
        ({"device_memory": "20GiB"}, ValueError, "does not fit GPU 2"),
        ({"device_memory": "1KB"}, ValueError, "raise device_memory"),
        ({"device_memory": 0.6, "n_workers": 6}, ValueError, "each of 2 workers"),
        ({"device_memry": 1}, TypeError, "did you mean 'device_memory'"),
        ({"rmm_managed_memory": True, "rmm_async": True}, ValueError, "choose one"),
        ({"rmm_managed_memory": True, "enable_nvlink": True}, ValueError, "NVLink"),
        ({"rmm_release_threshold": "1GB"}, ValueError, "requires rmm_async"),
        ({"rmm_maximum_pool_size": "1GB"}, ValueError, "use device_memory"),
        ({"rmm_pool_size": "2GB", "device_memory": "1GB"}, ValueError, "above device_memory"),
        ({"rmm_pool_size": "2GB", "rmm_maximum_pool_size": "1GB"}, ValueError, "above rmm_max"),
        ({"rmm_pool_size": "1GB", "device": "cpu"}, ValueError, "needs a GPU"),
        ({"rmm_allocator_external_lib_list": "jax"}, ValueError, "'cupy' or 'torch'"),
        ({"rmm_allocator_external_lib_list": 5}, ValueError, "list of names"),
        ({"enable_infiniband": True, "protocol": "tcp"}, TypeError, "protocol='ucx'"),
        ({"protocol": "udp"}, ValueError, "choose 'tcp'"),
        ({"worker_class": dict}, TypeError, "subclass of Worker"),
        ({"local_directory": "/dev/null/x"}, ValueError, "another local_directory"),
        ({"spill_dir": "/dev/null/x"}, ValueError, "another spill_dir"),
    ],
)
def test_bad_options_fail_before_any_process(three_gpus, with_packages, start, given, kind, words):
    before = psutil.Process().children()
    with pytest.raises(kind, match=words):
        start(**given)
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("given", "module", "remedy"),
    [
        ({"rmm_async": True}, "rmm", "pip install rmm-cu12"),
        ({"enable_cudf_spill": True}, "cudf", "pip install cudf-cu12"),
        ({"protocol": "ucx"}, "distributed_ucxx", "pip install distributed-ucxx-cu12"),
        ({"enable_tcp_over_ucx": True}, "distributed_ucxx", "pip install distributed-ucxx-cu12"),
        ({"pre_import": "os,no_such.module"}, "no_such", "needs no_such"),
    ],
)
def test_a_missing_package_names_its_remedy(three_gpus, given, module, remedy):
    if importlib.util.find_spec(module):
        pytest.skip(f"{module} is installed")
    with pytest.raises(ImportError, match=remedy) as raised:
        sm.LocalCUDACluster(**given)
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"scheduler": None}, "no scheduler"),
        ({"host": "127.0.0.1", "interface": "lo"}, "drop one"),
        ({"host": "127.0.0.1", "listen_address": "tcp://127.0.0.1:1"}, "drop those"),
        ({"contact_address": "tcp://127.0.0.1:1"}, "needs listen_address"),
        ({"listen_address": "tcp://127.0.0.1:1"}, "5 workers cannot share"),
        ({"worker_port": "9000:9002"}, "such as 9000:9004"),
        ({"resources": "GPU"}, "like 'GPU=1"),
    ],
)
def test_bad_addresses(three_gpus, given, words):
    with pytest.raises(ValueError, match=words):
        in_a_loop(**given)


def test_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [config.device for config in configs(device_memory="1GB", n_workers=2).values()] == [
        None
    ] * 2
    with pytest.raises(sm.DeviceUnusable, match="no GPU is visible"):
        sm.LocalCUDACluster(device="cuda")
    with pytest.raises(ValueError, match="'63'"):
        sm.LocalCUDACluster("63")
    with pytest.raises(ValueError, match="security=True"):
        sm.LocalCUDACluster(protocol="tls")
    with pytest.raises(ValueError, match="processes=False"):
        sm.LocalCUDACluster(processes=False)


def test_arguments_keep_dask_cudas_order():
    wanted = """CUDA_VISIBLE_DEVICES n_workers threads_per_worker memory_limit device_memory_limit
        enable_cudf_spill cudf_spill_stats local_directory protocol enable_tcp_over_ucx
        enable_infiniband enable_nvlink enable_rdmacm rmm_pool_size rmm_maximum_pool_size
        rmm_managed_memory rmm_async rmm_allocator_external_lib_list rmm_release_threshold
        rmm_log_directory rmm_track_allocations log_spilling pre_import"""
    found = inspect.signature(sm.LocalCUDACluster).parameters.values()
    assert [p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD] == wanted.split()


@pytest.mark.parametrize(
    ("given", "on"),
    [
        ({}, ""),
        ({"nvlink": True}, "nvlink cuda-copy"),
        ({"infiniband": False}, "tcp nvlink cuda-copy"),
        ({"infiniband": True, "nvlink": False, "rdmacm": True}, "infiniband rdmacm cuda-copy"),
    ],
)
def test_ucx_transports(given, on):
    assert [
        name for name, value in UcxTransports(**given).settings().items() if value
    ] == on.split()


def test_questions_about_devices(three_gpus, monkeypatch):
    assert (devices.get_gpu_count(), devices.get_n_gpus()) == (3, 5)
    assert [devices.get_gpu_uuid(d) for d in (1, "1", "MIG-2")] == ["GPU-bb", "GPU-bb", "GPU-cc"]
    assert [devices.get_device_total_memory(d) // GiB for d in (0, "MIG-3")] == [80, 10]
    allowed = os.sched_getaffinity(0)
    assert devices.get_cpu_affinity(0) == sorted(allowed & {1, 2, 64} or allowed)
    assert devices.cuda_visible_devices(1) == "1,2,0"
    assert devices.parse_device_bytes(0.5, 1) == 20 * GiB
    assert devices.parse_device_bytes("1000B", alignment_size=256) == 768
    assert [devices.parse_device_memory_limit(s) for s in ("default", 0)] == [64 * GiB, None]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-aa")
    assert (devices.get_n_gpus(), devices.cuda_visible_devices(1)) == (2, "GPU-aa,1")
    assert [devices.nvml_device_index(i, "1,GPU-aa") for i in (0, 1)] == [1, "GPU-aa"]
    for bad in (lambda: devices.get_gpu_uuid(9), lambda: devices.parse_cuda_visible_device("x")):
        with pytest.raises(ValueError):
            bad()


def test_worker_spec_takes_a_class(three_gpus):
    class OwnNanny(Nanny):
        pass

    class OwnWorker(Worker):
        pass

    for cls in Nanny, OwnNanny:
        specs = sm.worker_spec(cls=cls, CUDA_VISIBLE_DEVICES=[0, 1])
        assert [issubclass(spec["cls"], cls) for spec in specs.values()] == [True, True]
        assert "cls" not in specs[0]["options"]
    for given in {"cls": OwnWorker}, {"cls": Nanny, "worker_class": OwnWorker}:
        specs = sm.worker_spec(CUDA_VISIBLE_DEVICES=[0], **given)
        assert specs[0]["options"]["worker_class"] is OwnWorker
    with pytest.raises(TypeError, match="give only one"):
        sm.worker_spec(cls=OwnNanny, worker_class=OwnWorker)
    with pytest.raises(TypeError, match="subclass of Worker or Nanny"):
        sm.worker_spec(cls=dict)
    with pytest.raises(TypeError, match="no option 'nthread'"):
        sm.worker_spec(cls=Nanny, nthread=1)
