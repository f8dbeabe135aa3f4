import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from tests.graph.edge_lists import Edges, check_graph, dataset
from tests.store.file_checks import check, refused

pytestmark = pytest.mark.slow

MiB = 1 << 20


def check_peaks(ctx, budget):
    stats = ctx.stats()
    assert max(stats.peak_device_bytes, stats.peak_host_bytes) <= budget


@pytest.mark.exhaustive
def test_a_node_with_ten_million_edges_builds_in_a_sixth_of_its_size(tight):
    src = np.arange(10_400_000, dtype=np.int32) % 1000
    dst = np.full(len(src), 500, np.int32)
    dst[::26] = src[::26]
    with sm.Graph.from_edges(src, dst) as g:
        assert g.location == "disk"
        check_peaks(tight, 16 * MiB)
        check_graph(g, Edges(src, dst), 1000)


def test_renumbered_edges_of_several_budgets_are_built_saved_and_loaded(device, tmp_path):
    def job(ctx):
        edges = Edges.random(1_000_000, 20_000)
        ds = dataset(ctx, **edges.columns | {"src": edges.src * 99, "dst": edges.dst * 99})
        with sm.Graph.from_dataset(ds, weights="weights", times="times", renumber=True) as g:
            g.save(tmp_path / "g")
        with sm.Graph.load(tmp_path / "g") as g:
            check_peaks(ctx, 8 * MiB)
            check_graph(g, edges, 20_000)
            assert g.node_map.collect()["id"].combine_chunks() == pa.array(np.arange(20_000) * 99)
        edges.weights[0] = -1  # which one rank finds while the other still waits for its rows
        ds = dataset(ctx, **edges.columns).head(300_000).sort("weights")
        refused(ValueError, "has -1.0", sm.Graph.from_dataset, ds, weights="weights")
        assert ds.count() == 300_000

    sm.run(job, ranks=2, device=device, device_memory="8MiB", host_memory="8MiB")


@pytest.mark.parametrize("renumber", [False, True])
def test_a_graph_is_built_beside_stores_that_fill_the_budget(tight, renumber):
    edges = Edges.random(250_000, 5000)
    ds = dataset(tight, **edges.columns)
    with sm.DistTensor(12 * MiB, "uint8", location="cuda"):
        options = {"weights": "weights", "times": "times", "edge_attrs": ["src"]}
        with sm.Graph.from_dataset(ds, **options, renumber=renumber) as g:
            check_graph(g, edges, 5000)
            check(g.edge_attrs["src"], edges.src)


def test_a_graph_may_take_most_of_the_budget(tight):
    edges = Edges.random(1_500_000, 1000)
    edges.weights = edges.times = None
    with sm.Graph.from_edges(**edges.columns, location="cuda") as g:
        check_graph(g, edges, 1000)
