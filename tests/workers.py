"""Real Dask clusters, and the tasks that their tests share.

Ranks import this too, so it imports Dask and pytest only where it uses them.
"""

import importlib.util
from contextlib import contextmanager

import numpy as np

import spanmem as sm

MiB = 1 << 20


@contextmanager
def client_of(device, n_workers=1, **options):
    from distributed import Client

    options = {"dashboard_address": None, "device": device, "n_workers": n_workers} | options
    with sm.LocalCUDACluster(**options) as cluster, Client(cluster) as client:
        yield client


def budget(device, nbytes):
    """The option that caps the tier that a device works in."""
    return {"device_memory" if device == "cuda" else "host_memory": nbytes}


def xp(device):
    return importlib.import_module("cupy" if device == "cuda" else "numpy")


def numbers(device, seed, nbytes=4 * MiB):
    return xp(device).arange(seed, seed + nbytes // 8)


def is_numbers(array, seed):
    found = array if isinstance(array, np.ndarray) else array.get()
    return np.array_equal(found, np.arange(seed, seed + len(found)))


def fill(client, device, count, nbytes=4 * MiB, **where):
    """Results that were made one after another."""
    futures = []
    for seed in range(count):
        futures.append(client.submit(numbers, device, seed, nbytes, pure=False, **where))
        assert futures[-1].exception() is None
    return futures


def are_whole(client, futures, **where):
    return all(client.gather(client.map(is_numbers, futures, range(len(futures)), **where)))


def on_worker(client, function, name=0):
    """``function(worker)``, on the event loop of the worker with that place among the names."""
    address = addresses(client)[name]
    return client.run(lambda dask_worker: function(dask_worker), workers=[address])[address]


def addresses(client):
    names = client.run(lambda dask_worker: str(dask_worker.name))
    return sorted(names, key=names.get)


def moved(client, activity, name=0):
    """Bytes."""
    return on_worker(client, lambda w: w.data.cumulative_metrics.get((activity, "bytes"), 0), name)


def needs(module):
    """Without importing it, which might start CUDA here."""
    import pytest

    found = importlib.util.find_spec(module)
    return pytest.mark.skipif(not found, reason=f"{module} is not installed")
