"""Object stores: moto's S3 on loopback, and fsspec's memory."""

import logging
import os
import secrets
from types import SimpleNamespace

import fsspec
import pyarrow.fs as pafs
import pytest

# Set before any rank starts, since the AWS library reads it once.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="module")
def s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    port = server.get_host_and_port()[1]
    options = {"endpoint_override": f"127.0.0.1:{port}", "scheme": "http", "region": "us-east-1"}
    credentials = {"access_key": "dummy", "secret_key": "unsaid"}
    system = pafs.S3FileSystem(allow_bucket_creation=True, **credentials, **options)
    system.create_dir("bucket")
    query = "&".join(f"{name}={value}" for name, value in options.items())
    yield SimpleNamespace(
        system=system,
        port=port,
        options=options | credentials,
        uri=lambda path: f"s3://dummy:unsaid@{path}?{query}",
    )
    server.stop()


def file_system(request):
    """``given`` is what a user passes, ``system`` the same for pyarrow, and ``root`` is new."""
    root = f"bucket/{secrets.token_hex(4)}"
    if request.param == "disk":
        given, system, root = None, pafs.LocalFileSystem(), str(request.getfixturevalue("tmp_path"))
    elif request.param == "s3":
        given = system = request.getfixturevalue("s3").system
    else:
        given = fsspec.filesystem("memory")
        system = pafs.PyFileSystem(pafs.FSSpecHandler(given))
    return SimpleNamespace(given=given, system=system, root=root, kind=request.param)


@pytest.fixture(params=["s3", "fsspec"])
def store(request):
    return file_system(request)


@pytest.fixture(params=["disk", "s3", "fsspec"])
def anywhere(request):
    return file_system(request)
