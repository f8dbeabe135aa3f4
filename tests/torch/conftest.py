import pytest

from tests.store.conftest import session, trio  # noqa: F401


@pytest.fixture(params=[1, 2], ids="{}ranks".format)
def one_or_two(request, sessions, device):
    return sessions(device, request.param)
