import gc
import os
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from hypothesis import HealthCheck, settings

import spanmem as sm
from spanmem.device import discovery
from spanmem.device.discovery import visible_devices
from tests.hosts import Hosts

GiB = 1 << 30

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run the tests so marked too")
    parser.addoption("--update-plans", action="store_true", help="write TPC-H's plans again")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Those that wait longest go first, while other tests can use the cores."""
    if not config.getoption("--exhaustive"):
        left_out = [item for item in items if item.get_closest_marker("exhaustive")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    first = {"tests.launch.test_on_clusters": 0, "tests.launch.test_across_hosts": 1}
    items.sort(key=lambda item: first.get(item.module.__name__, len(first)))


def pytest_collection_finish():
    """Running out of memory collects garbage, which need not visit all that has been imported."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not visible_devices():
        pytest.skip("no GPU is visible")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def ctx(device):
    """This process as the only rank, with room to spare."""
    with sm.init(device=device, device_memory="1GiB", host_memory="1GiB") as ctx:
        yield ctx


@pytest.fixture
def tight(device, tmp_path):
    """The same with budgets of 16 MiB, spilling to ``tmp_path``."""
    with sm.init(
        device=device, device_memory="16MiB", host_memory="16MiB", spill_dir=tmp_path
    ) as c:
        yield c


@pytest.fixture(scope="session")
def sessions():
    """Shared sessions with budgets of 64 MiB, by device and number of ranks."""
    started = {}

    def get(device, ranks):
        if (device, ranks) not in started:
            started[device, ranks] = sm.Session(
                ranks=ranks, device=device, device_memory="64MiB", host_memory="64MiB"
            )
        return started[device, ranks]

    yield get
    for session in started.values():
        session.close()


@pytest.fixture(params=[1, 2, pytest.param(4, marks=pytest.mark.slow)], ids="{}ranks".format)
def session(request, sessions, device):
    return sessions(device, request.param)


@pytest.fixture
def pair(sessions, device):
    return sessions(device, 2)


@pytest.fixture
def hosts(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts")) as hosts:
        yield hosts


@pytest.fixture(scope="session")
def public_data():
    if not (folder := os.environ.get("SPANMEM_TEST_DATA")):
        pytest.skip("SPANMEM_TEST_DATA does not name the folder of public test data")
    return Path(folder)


@pytest.fixture
def three_gpus(monkeypatch):
    """GPU-aa of 80 GiB, GPU-bb of 40 GiB, and GPU-cc in three MIG slices of 10 GiB."""
    sizes = {"GPU-aa": 80, "GPU-bb": 40, "MIG-0": 10, "MIG-2": 10, "MIG-3": 10}

    def mig_slice(handle, position):
        if position == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return f"MIG-{position}"

    def mig_mode(handle):
        if handle == "GPU-aa":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [int(handle == "GPU-cc")] * 2

    fakes = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: "570.1",
        "SystemGetCudaDriverVersion": lambda: 12080,
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": ["GPU-aa", "GPU-bb", "GPU-cc"].__getitem__,
        "DeviceGetUUID": str,
        "DeviceGetName": lambda handle: "Card",
        "DeviceGetCudaComputeCapability": lambda handle: (9, 0),
        "DeviceGetCpuAffinity": lambda handle, words: [0b110, 1],
        "DeviceGetMemoryInfo": lambda h: SimpleNamespace(total=sizes[h] * GiB, free=sizes[h] * GiB),
        "DeviceGetMigMode": mig_mode,
        "DeviceGetMaxMigDeviceCount": lambda handle: 4,
        "DeviceGetMigDeviceHandleByIndex": mig_slice,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", fake)
    monkeypatch.setattr(discovery, "missing_gpu_packages", list)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def block(request):
    """The block of the docs that the test is marked with."""
    from tests.docs import pages

    return pages.find(*request.node.get_closest_marker("block").args)


@pytest.fixture
def on_one_cpu_rank(sessions):
    return lambda job: sessions("cpu", 1).run(job)[0]
