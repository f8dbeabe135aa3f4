import pytest


@pytest.fixture(params=[1, 2, 3], ids="{}ranks".format)
def session(request, sessions, device):
    return sessions(device, request.param)


@pytest.fixture
def trio(sessions, device):
    return sessions(device, 3)
