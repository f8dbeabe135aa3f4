import os
import sys
from pathlib import Path

import pytest

import spanmem as sm
from tests.docs.snippet import Snippet
from tests.workers import client_of


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """A path with this Python's commands, whether or not spanmem is installed in it."""
    folder = tmp_path_factory.mktemp("programs")
    for name, module in {"python": "", "spanmem": "-m spanmem", "dask": "-m dask"}.items():
        (folder / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {module} "$@"\n')
        (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{Path(sys.executable).parent}"


@pytest.fixture
def snippet(request, block, device, programs, tmp_path, monkeypatch):
    """The test's block, on its device and in its folder."""
    for shared in {"pair", "session"} & {*request.fixturenames}:
        request.getfixturevalue(shared)  # before the changes below, which its ranks would keep
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", programs, prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(Path(sm.__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("SPANMEM_DEVICE", device)
    return Snippet(str(block), block.text, folder, device, tmp_path / "ran")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    if snippet := item.funcargs.get("snippet"):
        assert snippet.receipt.exists(), f"{item.name} never ran {snippet.place}"
    return result


@pytest.fixture(scope="module")
def client(device):
    with client_of(device, device_memory="256MiB", host_memory="256MiB") as client:
        yield client
