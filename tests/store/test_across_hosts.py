from unittest import mock

import pytest

from spanmem.comm import hosts
from tests import engines
from tests.hosts import Hosts
from tests.store.across_hosts import tour

pytestmark = pytest.mark.slow


def test_two_hosts_with_two_ranks_each(device, tmp_path):
    with Hosts(tmp_path, count=2) as two:
        job = engines.srun(two, ["-m", "tests.store.across_hosts", device], per_host=2)
        assert set(job.wait()) == {0}, job.output


def test_hosts_with_unequal_numbers_of_ranks(trio):
    def job(ctx):
        with mock.patch.object(hosts, "host_id", lambda: f"host{ctx.rank % 2}"):
            tour(ctx)

    trio.run(job)
