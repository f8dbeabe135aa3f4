import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import spanmem as sm
from spanmem.device.discovery import visible_cards

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not visible_cards():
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


@pytest.fixture(params=[1, 2, 4], ids="{}ranks".format)
def session(request, sessions, device):
    return sessions(device, request.param)


@pytest.fixture
def pair(sessions, device):
    return sessions(device, 2)


@pytest.fixture(scope="session")
def public_data():
    if not (folder := os.environ.get("SPANMEM_TEST_DATA")):
        pytest.skip("SPANMEM_TEST_DATA does not name the folder of public test data")
    return Path(folder)
