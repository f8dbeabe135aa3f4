import json

import fsspec
import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from tests.graph.edge_lists import Edges, check_graph, dataset, leaving_nothing
from tests.store.file_checks import check, check_no_drafts, once, refused, sample, tensor_of

BUYS, KNOWS = ("user", "buys", "item"), ("user", "knows/likes", "user")
EDGES, FEATURES = Edges.random(3000, 100), sample((100, 3), "bfloat16")
NAMES = np.array(sorted(f"n{i}" for i in range(100)))
COLUMNS = {"weights": "weights", "times": "times", "edge_attrs": ["times"], "renumber": True}


def named(ctx):
    return dataset(ctx, **EDGES.columns | {"src": NAMES[EDGES.src], "dst": NAMES[EDGES.dst]})


def small(ctx):
    return sm.Graph.from_edges(**EDGES.share(ctx))


@pytest.mark.slow
@pytest.mark.parametrize(("savers", "loaders"), [(1, 3), (3, 2), (2, 1)])
def test_another_number_of_ranks_loads_both_kinds(sessions, device, tmp_path, savers, loaders):
    def save(ctx):
        with sm.Graph.from_dataset(named(ctx), **COLUMNS) as g, tensor_of(FEATURES) as x:
            g.node_attrs["x"] = x
            g.save(tmp_path / "g")
            edges = {KNOWS: named(ctx), BUYS: dataset(ctx, **EDGES.columns).head(0)}
            edges[BUYS] = edges[BUYS].with_columns(src="")
            nodes = {"shop": dataset(ctx, id=pa.array([7, -1], "int8"))}
            with sm.HeteroGraph.from_datasets(edges, **COLUMNS, nodes=nodes) as h:
                h.node_attrs["user"]["x"] = x
                h.save(tmp_path / "h")

    def check_named(graph, attrs, node_map):
        check_graph(graph, EDGES, 100)
        check(graph.edge_attrs["times"], EDGES.times)
        check(attrs["x"], FEATURES)
        assert node_map.collect() == pa.table({"id": NAMES, "index": np.arange(100)})
        assert abs(len(graph.neighbours.local_range) - 3000 / loaders) < 60

    def load(ctx):
        with leaving_nothing(ctx):
            with sm.Graph.load(tmp_path / "g", layout="distributed", location="disk") as g:
                assert (g.num_nodes, g.layout, g.location) == (100, "distributed", "disk")
                check_named(g, g.node_attrs, g.node_map)
            with sm.HeteroGraph.load(tmp_path / "h") as h:
                assert h.num_nodes == {"user": 100, "item": 0, "shop": 2}
                assert h.edge_types == [KNOWS, BUYS] and h[BUYS].num_nodes == (100, 0)
                check_named(h[KNOWS], h.node_attrs["user"], h.node_map["user"])
                assert h.node_map["shop"].collect()["id"].chunk(0).type == pa.int8()
                assert h.node_map["item"].count() == 0

    sessions(device, savers).run(save)
    sessions(device, loaders).run(load)
    check_no_drafts(tmp_path)


@pytest.mark.parametrize(
    ("ends", "nodes", "places"),
    [([0, 0, 1, 6, 6], 2, 1), ([4, 5, 6], 0, 4), ([0, 1, 2], 2, 2), ([0], 1, 0)],
)
def test_a_borrowed_csr_returns_aligned(pair, tmp_path, ends, nodes, places):
    def job(ctx):
        sources = np.arange(6) % 4
        with tensor_of(np.array(ends)) as offsets, tensor_of(sources) as neighbours:
            sm.Graph.from_csr(offsets, neighbours, num_sources=4).save(tmp_path / "g")
        with sm.Graph.load(tmp_path / "g") as g:
            check(g.offsets, np.array(ends))
            check(g.neighbours, sources)
            assert g.adjacency.edge_ids is None and g.adjacency.aligned
            return g.offsets.local_range, g.neighbours.local_range

    first, second = pair.run(job)
    assert first == (range(nodes), range(places))
    assert second == (range(nodes, len(ends)), range(places, 6))


def test_a_graph_with_no_edges_returns(pair, tmp_path):
    def job(ctx):
        for nodes in 0, 5:
            with sm.Graph.from_edges([], [], nodes) as g:
                g.save(tmp_path / "g", overwrite=True)
            with sm.Graph.load(tmp_path / "g") as g:
                check_graph(g, Edges(*np.empty((2, 0), int)), nodes)

    pair.run(job)


def test_the_files_are_as_documented(ctx, tmp_path):
    def rows(column):
        (file,) = (file for file in fields["files"] if file["column"] == column)
        dtype = fields["columns"][column]["dtype"]
        return np.fromfile(tmp_path / "g" / file["name"], dtype, file["rows"])

    with sm.Graph.from_dataset(named(ctx), **COLUMNS) as g:
        g.save(tmp_path / "g")
    fields = json.loads((tmp_path / "g" / "_spanmem.json").read_text())
    assert [*fields.values()][:4] == ["spanmem-checkpoint", 1, "graph", 0]
    assert fields["notes"] == {
        "sources": 100,
        "bipartite": False,
        "topology": {"offsets": 0, "neighbours": 1, "edge_ids": 2, "weights": 3, "times": 4},
        "node_attrs": {},
        "edge_attrs": {"times": 5},
        "node_map": {"blocks": 6, "sizes": 7},
    }
    assert np.array_equal(rows(2), np.argsort(EDGES.dst, kind="stable"))
    assert np.array_equal(rows(5), EDGES.times)
    blocks = np.split(rows(6), rows(7).cumsum()[:-1])
    ids = pa.concat_tables(pa.ipc.open_stream(block.tobytes()).read_all() for block in blocks)
    assert ids == pa.table({"id": NAMES})


@pytest.mark.slow
def test_damage_to_any_file_is_named_and_leaves_nothing(pair, tmp_path):
    def flip(path):
        data = bytearray(path.read_bytes())
        data[3] ^= 1
        path.write_bytes(data)

    def job(ctx):
        with sm.HeteroGraph.from_datasets({KNOWS: named(ctx)}, **COLUMNS) as h:
            h.save(tmp_path / "h")
        paths = [*sorted((tmp_path / "h").glob("part-00001-*")), tmp_path / "h" / "_spanmem.json"]
        assert len(paths) == 9
        with leaving_nothing(ctx):
            for path in paths:
                once(ctx, flip, path)
                refused(sm.DamagedData, path.name, sm.HeteroGraph.load, tmp_path / "h")
                once(ctx, flip, path)

    pair.run(job)


def test_a_folder_says_what_it_holds_and_bad_saves_replace_nothing(pair, tmp_path):
    def job(ctx):
        graph, tensor, whole = (tmp_path / name for name in "gxh")
        with small(ctx) as g, tensor_of(FEATURES) as x, sm.HeteroGraph({KNOWS: g}) as h:
            for each, folder in (g, graph), (x, tensor), (h, whole):
                each.save(folder)
            refused(ValueError, "holds a Graph; read it with Graph.load", sm.DistTensor.load, graph)
            refused(ValueError, "holds a Graph", sm.HeteroGraph.load, graph)
            refused(ValueError, "holds a HeteroGraph", sm.Graph.load, whole)
            refused(ValueError, "holds a DistTensor", sm.Graph.load, tensor)
            refused(FileNotFoundError, "does not exist", sm.Graph.load, tmp_path / "none")
            refused(ValueError, "not a layout", sm.Graph.load, graph, layout="flat")
            refused(FileExistsError, "exists already", g.save, graph)
            g.node_attrs[f"x{ctx.rank}"] = x
            refused(ValueError, "all ranks must give the same", g.save, graph, True)
            g.node_attrs["x"] = g.node_attrs.pop(f"x{ctx.rank}")
            if ctx.rank:
                x.read_local = lambda start, stop: 1 / 0
            refused(ZeroDivisionError, "zero", g.save, graph, True)
        refused(ValueError, "Graph is closed", g.save, graph, True)
        with sm.Graph.load(graph) as g:
            check_graph(g, EDGES, 100)
            assert not g.node_attrs

    pair.run(job)
    check_no_drafts(tmp_path)


def test_an_object_store_keeps_one_whole_version(ctx, tmp_path):
    system, folder = fsspec.filesystem("memory"), f"bucket/{tmp_path.name}"
    with sm.Graph.from_dataset(named(ctx), **COLUMNS) as g:
        g.save(folder, filesystem=system)
    with small(ctx) as g:
        refused(FileExistsError, "exists already", g.save, folder, filesystem=system)
        g.save(folder, overwrite=True, filesystem=system)
    assert len(system.ls(folder)) == 6
    with sm.Graph.load(folder, filesystem=system) as g:
        check_graph(g, EDGES, 100)
        assert g.node_map is None
    system.rm(folder, recursive=True)
