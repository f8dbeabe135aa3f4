"""Workers with the real RMM, UCX and cuDF."""

import shutil
import subprocess
import sys

import pytest
from distributed import wait
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize

from spanmem.cluster.inspection import get_cluster_configuration
from tests import watch
from tests.workers import MiB, addresses, are_whole, client_of, fill, moved, needs, on_worker, xp

pytestmark = [pytest.mark.gpu, needs("rmm")]


def rmm_buffer(value, nbytes):
    import rmm

    return rmm.DeviceBuffer.to_device(bytes([value]) * nbytes)


def resources(_):
    import rmm

    found = [rmm.mr.get_current_device_resource()]
    while hasattr(found[-1], "upstream_mr"):
        found.append(found[-1].upstream_mr)
    return [type(resource).__name__ for resource in found]


@pytest.mark.parametrize(
    ("options", "base"),
    [
        ({}, "CallbackMemoryResource"),
        ({"rmm_allocator_external_lib_list": "cupy"}, "CallbackMemoryResource"),
        ({"rmm_pool_size": "64MiB"}, "PoolMemoryResource"),
        (
            {"rmm_pool_size": "64MiB", "rmm_allocator_external_lib_list": ["cupy"]},
            "PoolMemoryResource",
        ),
        ({"rmm_async": True, "rmm_release_threshold": "64MiB"}, "CudaAsyncMemoryResource"),
        ({"rmm_managed_memory": True}, "ManagedMemoryResource"),
    ],
)
def test_rmm_and_cupy_spill_each_other_under_one_budget(options, base):
    with client_of("cuda", device_memory="256MiB", device_memory_limit=0, **options) as client:
        assert base in on_worker(client, resources)
        arrays = fill(client, "cuda", 12, 16 * MiB)
        assert not moved(client, "device-to-host")
        assert client.submit(lambda: rmm_buffer(0, 128 * MiB).size).result() == 128 * MiB
        assert moved(client, "device-to-host") >= 64 * MiB
        buffers = client.map(rmm_buffer, range(24), nbytes=16 * MiB)
        wait(buffers)
        assert are_whole(client, arrays)
        found = client.gather(client.map(lambda buffer: set(buffer.tobytes()[::4099]), buffers))
        assert found == [{value} for value in range(24)]
        with pytest.raises(MemoryError):
            client.submit(lambda: rmm_buffer(0, 300 * MiB).size).result()
        assert are_whole(client, arrays, pure=False)


class Frame:
    """Part of an RMM buffer, which only Dask's serialiser reaches, as in cuDF."""

    def __init__(self, memory, start):
        self._reach = lambda: memory
        address, size = memory.__cuda_array_interface__["data"][0] + start, memory.size - start
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


cuda_serialize.register(Frame, lambda frame: ({}, [frame]))
cuda_deserialize.register(Frame, lambda _, frames: Frame(frames[0], 0))


def test_a_librarys_own_objects_on_rmm_spill_and_travel():
    def contents(frame):
        values = xp("cuda").asarray(frame)
        return type(frame), values.size, int(values.min()), int(values.max())

    with client_of("cuda", 2, device_memory="64MiB", host_memory="32MiB") as client:
        first, second = addresses(client)
        frames = client.map(lambda n: Frame(rmm_buffer(n, 8 * MiB), 64), range(20), workers=[first])
        for place in (first, second):
            found = client.gather(client.map(contents, frames, workers=[place], pure=False))
            assert found == [(Frame, 8 * MiB - 64, n, n) for n in range(20)]
        assert moved(client, "disk-write")


@needs("torch")
@pytest.mark.parametrize("pool", [None, "64MiB"])
def test_torch_through_rmm_spills_on_demand(pool):
    def ones(nbytes):
        import torch

        with torch.cuda.stream(torch.cuda.Stream()):
            return int(torch.ones(nbytes // 8, dtype=torch.int64, device="cuda").sum()) * 8

    options = {"rmm_allocator_external_lib_list": "torch", "rmm_pool_size": pool}
    with client_of("cuda", device_memory="256MiB", device_memory_limit=0, **options) as client:
        arrays = fill(client, "cuda", 12, 16 * MiB)
        assert client.submit(ones, 128 * MiB).result() == 128 * MiB
        assert moved(client, "device-to-host") and are_whole(client, arrays)


@pytest.mark.alone
def test_a_pool_is_taken_at_the_start_logged_and_tracked(tmp_path):
    before = watch.card_used()
    options = {"rmm_log_directory": tmp_path, "rmm_track_allocations": True}
    with client_of("cuda", rmm_pool_size=4_000_000_100, **options) as client:
        assert watch.card_used() - before > 4e9
        assert get_cluster_configuration(client)["rmm"]["initial_pool_size"] == 4_000_000_000
        assert "TrackingResourceAdaptor" in on_worker(client, resources)
        fill(client, "cuda", 1, 24 * MiB)
    assert f",{24 * MiB}," in (tmp_path / "rmm_log_0.dev0.txt").read_text()


NETWORK = """
mount -t sysfs none /sys
ip link add veth0 type veth peer name veth1
ip address add 192.0.2.1/24 dev veth0
for name in lo veth0 veth1; do ip link set $name up; done
"""
UCX = """
import sys
from spanmem.cluster.inspection import get_cluster_configuration
from tests.workers import *

options = eval(sys.argv[1])
with client_of("cuda", 2, device_memory="128MiB", host_memory="64MiB", **options) as client:
    first, second = addresses(client)
    assert first.startswith("ucx://")
    futures = fill(client, "cuda", 24, 10 * MiB, workers=[first])
    assert moved(client, "disk-write")
    assert are_whole(client, futures, workers=[second])
    assert is_numbers(futures[0].result(), 0) and is_numbers(futures[-1].result(), 23)
    assert moved(client, "host-to-device") == 0
    transports = get_cluster_configuration(client)["ucx-transports"]
print(*transports)
"""


@needs("distributed_ucxx")
@pytest.mark.parametrize(
    "options",
    [
        {"protocol": "ucx"},
        {"enable_tcp_over_ucx": True},
        {"enable_nvlink": True, "rmm_pool_size": "64MiB"},
    ],
)
def test_ucx(options):
    """UCX listens on every address and cannot use loopback, so this has a network of its own."""
    apart = ["unshare", "-rnm", "sh", "-ec", NETWORK + 'exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("cannot make a network namespace")
    command = [*apart, sys.executable, "-c", UCX, repr(options)]
    transports = subprocess.check_output(command, text=True).splitlines()[-1].split()
    assert "cuda_copy" in transports
    assert ("cuda_ipc" in transports) == ("enable_tcp_over_ucx" not in options)


def frame(seed):
    import cudf
    import cupy

    values = cudf.Series(cupy.arange(seed, seed + 500_000))
    return cudf.DataFrame({"n": values.where(values % 7 != 0), "s": values.astype(str)})


@needs("cudf")
@pytest.mark.parametrize("options", [{}, {"rmm_pool_size": "64MiB"}, {"enable_cudf_spill": True}])
def test_cudf(options):
    sizes = {} if "enable_cudf_spill" in options else {"device_memory": "128MiB"}
    with client_of("cuda", 2, host_memory="64MiB", **sizes, **options) as client:
        first, second = addresses(client)
        frames = client.map(frame, range(30), workers=[first])
        wait(frames)
        assert bool(moved(client, "disk-write")) == bool(sizes)
        for place in (first, second):
            check = lambda found, seed: found.equals(frame(seed))  # noqa: E731
            assert all(
                client.gather(client.map(check, frames, range(30), workers=[place], pure=False))
            )
