import pytest

import spanmem as sm

pytest.importorskip("polars")


@pytest.fixture(params=[1, 3], ids="{}ranks".format)
def engine(request, device, sessions):
    """An engine that never falls back: in this process, or on the ranks of a shared session."""
    if request.param == 1:
        settings = {"ranks": 1, "device": device, "device_memory": "1GiB", "host_memory": "1GiB"}
    else:
        settings = {"session": sessions(device, request.param)}
    with sm.polars.Engine(fallback=False, **settings) as engine:
        yield engine


@pytest.fixture
def local(device):
    """An engine in this process that never falls back."""
    budgets = {"device_memory": "1GiB", "host_memory": "1GiB"}
    with sm.polars.Engine(ranks=1, fallback=False, device=device, **budgets) as engine:
        yield engine
