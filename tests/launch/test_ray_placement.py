"""Where ranks go on a Ray cluster. ``test_on_clusters.py`` runs them on a real one."""

import pytest

pytest.importorskip("ray")

from spanmem.ray._launcher import _spread_over_gpus, _spread_over_nodes


def nodes_with(*cpus):
    """Ray's description of nodes with these numbers of CPUs. A node's id is its position."""
    return [
        {"NodeID": f"{position:056d}", "Resources": {"CPU": count} if count else {}}
        for position, count in enumerate(cpus, start=1)
    ]


@pytest.mark.parametrize(
    ("ranks", "cpus", "expected"),
    [
        (None, (4, 4), [1, 2]),
        (5, (4, 4), [1, 1, 1, 2, 2]),
        (None, (0, 4, 4), [2, 3]),
        (2, (0,), [1, 1]),
    ],
)
def test_neighbouring_ranks_share_a_node_and_avoid_a_head_without_cpus(ranks, cpus, expected):
    placements = _spread_over_nodes(ranks, nodes_with(*cpus))
    assert [int(options["scheduling_strategy"].node_id) for options in placements] == expected


@pytest.mark.parametrize(("ranks", "gpus", "share"), [(2, 4, 1), (5, 4, 0.5), (6, 1, 0.1666)])
def test_the_shares_of_a_gpu_never_add_up_to_more_than_it(ranks, gpus, share):
    assert [options["num_gpus"] for options in _spread_over_gpus(ranks, gpus)] == [share] * ranks
