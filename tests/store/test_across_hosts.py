from tests import engines
from tests.hosts import Hosts


def test_two_hosts_with_two_ranks_each(device, tmp_path):
    with Hosts(tmp_path, count=2) as hosts:
        job = engines.srun(hosts, ["-m", "tests.store.across_hosts", device], per_host=2)
        assert set(job.wait()) == {0}, job.output
