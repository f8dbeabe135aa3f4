import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from spanmem.device.numa import NumaBinding, numa_nodes, share_of

ALL = ("cpu", "memory", "network")


@pytest.fixture
def root(tmp_path):
    """Two sockets, and a node with memory only."""
    files = {
        "devices/system/node/node0/cpulist": "0-3,8",
        "devices/system/node/node1/cpulist": "4-7,9",
        "devices/system/node/node2/cpulist": "",
        "class/infiniband/no_node/ports/1/state": "4: ACTIVE",
    }
    for device, node, states in [
        ("mlx5_0", 0, ["1: DOWN"]),
        ("mlx5_1", 1, ["1: DOWN", "4: ACTIVE"]),
        ("mlx5_2", 1, ["4: ACTIVE", "5: ACTIVE_DEFER"]),
        ("mlx5_3", -1, ["4: ACTIVE"]),
    ]:
        files[f"class/infiniband/{device}/device/numa_node"] = node
        for port, state in enumerate(states, 1):
            files[f"class/infiniband/{device}/ports/{port}/state"] = state
    for name, text in files.items():
        (tmp_path / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "sys" / name).write_text(f"{text}\n")
    return tmp_path


def in_a_thread(function):
    """A binding ends with its thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_memory_and_network_follow_the_cpus(root):
    binding = NumaBinding.around(frozenset({7, 9}), ALL, root)
    assert binding == NumaBinding(frozenset({7, 9}), 1, ("mlx5_1:2", "mlx5_2:1"))
    assert binding.variables() == {
        "UCX_NET_DEVICES": "mlx5_1:2,mlx5_2:1",
        "NCCL_IB_HCA": "=mlx5_1:2,mlx5_2:1",
    }


def test_only_what_is_asked_for_is_bound(root):
    cpus = frozenset({4})
    assert NumaBinding.around(cpus, ["cpu"], root) == NumaBinding(cpus=cpus)
    assert NumaBinding.around(cpus, ["memory"], root) == NumaBinding(node=1)
    assert NumaBinding.around(cpus, ["network"], root) == NumaBinding(
        ports=("mlx5_1:2", "mlx5_2:1")
    )


def test_what_is_not_there_stays_unbound(root):
    no_active_port = NumaBinding.around(frozenset({8}), ALL, root)
    assert (no_active_port.node, no_active_port.variables()) == (0, {})
    assert NumaBinding.around(frozenset({3, 4}), ALL, root).node is None
    assert NumaBinding.around(frozenset({0}), ALL, root / "no_sysfs") == NumaBinding(frozenset({0}))


@pytest.mark.parametrize(
    ("size", "shares"),
    [(2, [{0, 1}, {2, 8, 9}]), (7, [{0}, {1}, {2}, {8}, {9}, {0}, {1}])],
)
def test_ranks_divide_the_cpus(size, shares):
    assert [share_of({9, 8, 2, 1, 0}, rank, size) for rank in range(size)] == shares


def test_the_kernel_reports_the_binding():
    cpus = frozenset({max(os.sched_getaffinity(0))})
    if not (nodes := numa_nodes(cpus)):
        pytest.skip("the kernel has no NUMA")

    def bind():
        if refused := NumaBinding(cpus, nodes[0]).apply():
            pytest.skip(f"the system refuses {refused}")
        return os.sched_getaffinity(0), Path("/proc/thread-self/numa_maps").read_text().split()[1]

    assert in_a_thread(bind) == (cpus, f"prefer:{nodes[0]}")


def test_refusals_are_returned():
    cpus, memory = in_a_thread(NumaBinding(frozenset({100_000}), 1000).apply)
    assert cpus == "CPUs 100000 (Invalid argument)"
    assert memory.startswith("the memory of NUMA node 1000 (")
