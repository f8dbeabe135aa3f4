import dask
import pytest
from distributed import Client, LocalCluster

import spanmem as sm
from tests import workers


@pytest.fixture(scope="module")
def clusters():
    """Clients of two workers, by "plain" or a device. None of them is Dask's default."""
    started = {}

    def get(kind):
        if kind not in started:
            options = {"n_workers": 2, "dashboard_address": None, "silence_logs": 50}
            if kind == "plain":
                cluster = LocalCluster(threads_per_worker=2, host="127.0.0.1", **options)
            else:
                budgets = {"host_memory": "8MiB"} | workers.budget(kind, "8MiB")
                cluster = sm.LocalCUDACluster(device=kind, **budgets, **options)
            started[kind] = Client(cluster, set_as_default=False)
        started[kind].wait_for_workers(2)
        return started[kind]

    # Or Dask's own cluster drops a worker that is still restarting 15 s after an earlier death.
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}):
        yield get
    for client in started.values():
        cluster = client.cluster
        client.close()
        cluster.close()


@pytest.fixture(params=["plain", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def client(request, clusters):
    with clusters(request.param).as_current():
        yield clusters(request.param)


@pytest.fixture
def tight_client(clusters, device):
    """spanmem's workers, with budgets of 8 MiB."""
    with clusters(device).as_current():
        yield clusters(device)
