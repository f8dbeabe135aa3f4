import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from tests.graph.edge_lists import Edges, check_graph, dataset, everything, leaving_nothing
from tests.store.file_checks import check, check_and_close, refused, sample

BUYS, KNOWS = ("user", "buys", "item"), ("user", "knows", "user")
EDGES = Edges.random(2000, 100)
SPARSE = np.sort(np.random.default_rng(1).integers(-(2**62), 2**62, 100))
NAMES = np.array(sorted(f"{'é' * (i % 3)}n{i}" for i in range(100)))
COLUMNS = {"weights": "weights", "times": "times"}


@pytest.fixture(params=[1, 2, 3], ids="{}ranks".format)
def ranks(request, sessions, device):
    return sessions(device, request.param)


def check_map(node_map, ids):
    assert node_map.collect().to_pydict() == {"id": list(ids), "index": list(range(len(ids)))}


@pytest.mark.slow
def test_edge_ids_are_the_rows_of_parquet_and_of_a_concat(ranks, tmp_path):
    rows = sample((2000, 3), "int16")
    table = pa.table(EDGES.columns | {"rows": pa.FixedSizeListArray.from_arrays(rows.ravel(), 3)})
    for part in range(2):
        pq.write_table(
            table[1000 * part :][:1000], tmp_path / f"{part}.parquet", row_group_size=300
        )

    def job(ctx):
        parts = sm.concat(sm.read_parquet(tmp_path / f"{part}.parquet") for part in range(2))
        for ds in sm.read_parquet(tmp_path), parts:
            attrs = ["rows", "times"]
            with sm.Graph.from_dataset(ds, **COLUMNS, num_nodes=120, edge_attrs=attrs) as g:
                check_graph(g, EDGES, 120)
                check(g.edge_attrs["rows"], rows)
                check(g.edge_attrs["times"], EDGES.times)

    ranks.run(job)


def test_columns_of_any_fitting_type(ctx):
    def kept(role, values):
        ends = pa.array([0, 1], "uint8"), pa.array([1, 0], "int16").dictionary_encode()
        ds = dataset(ctx, a=ends[0], b=ends[1], c=values)
        with sm.Graph.from_dataset(ds, "a", "b", **{role: "c"}) as g:
            found = everything(getattr(g.adjacency, role))
        return found.dtype, found.tolist()[::-1]

    halves = pa.array([decimal.Decimal("0.5"), decimal.Decimal("2.0")])
    assert kept("weights", [0.1, 0.0]) == ("f8", [0.1, 0.0])
    assert kept("weights", halves) == ("f4", [0.5, 2.0])
    assert kept("weights", [True, False]) == kept("weights", [1, 0]) == ("f4", [1, 0])
    assert kept("times", halves) == kept("times", pa.array([0.5, 2], "float32")) == ("f8", [0.5, 2])
    for type in pa.timestamp("ns", "Europe/Paris"), pa.date32(), pa.duration("s"), pa.int8():
        assert kept("times", pa.array([7, -2], type)) == ("i8", [7, -2])


@pytest.mark.slow
def test_arbitrary_ids_are_numbered_in_sorted_order(ranks):
    def job(ctx):
        small, names = np.arange(-50, 50), pa.array(NAMES)
        mixed = np.append(np.arange(99), 2**63).astype("u8")
        low = Edges(EDGES.src, EDGES.dst % 99, EDGES.weights, EDGES.times)
        cases = [
            (SPARSE, SPARSE[EDGES.src], SPARSE[EDGES.dst], EDGES),
            (small, small[EDGES.src].astype("i1"), small[EDGES.dst], EDGES),
            (mixed, mixed[low.src], low.dst.astype("i4"), low),
            (NAMES, names.take(EDGES.src).dictionary_encode(), names.take(EDGES.dst), EDGES),
        ]
        for ids, src, dst, edges in cases:
            ds = dataset(ctx, **edges.columns | {"src": src, "dst": dst})
            with sm.Graph.from_dataset(ds, **COLUMNS, renumber=True, edge_attrs="times") as g:
                check_graph(g, edges, 100)
                check_map(g.node_map, ids.tolist())
                check(g.edge_attrs["times"], edges.times)
        refused(ValueError, "closed", g.node_map.count)
        with sm.Graph.from_dataset(ds.head(0), renumber=True) as g:
            assert (g.num_nodes, g.num_edges, g.node_map.count()) == (0, 0, 0)

    ranks.run(job)


@pytest.mark.slow
def test_lone_nodes_count_and_features_follow_the_map(ranks):
    edges, features = Edges(EDGES.src // 2 * 2, EDGES.dst // 2 * 2), sample((100,), "int32")

    def job(ctx):
        ds = dataset(ctx, src=NAMES[edges.src], dst=NAMES[edges.dst])
        nodes = dataset(ctx, x=features[::-1].copy(), id=pa.array(NAMES[::-1], pa.large_string()))
        for listed in nodes, sm.concat([nodes, nodes]).select("id").rename({"id": "name"}):
            with sm.Graph.from_dataset(ds, renumber=True, nodes=listed) as g:
                check_graph(g, edges, 100)
                rows = nodes.join(g.node_map, on="id")
                x = sm.DistTensor.from_dataset(rows, "x", ids="index", rows=g.num_nodes)
                check_and_close(x, features)

    ranks.run(job)


@pytest.mark.slow
def test_each_node_type_is_numbered_over_all_its_edge_types(ranks):
    buys, knows = Edges.random(600, 40, 30), Edges.random(900, 60, seed=1)
    knows.src += 40
    buys.times = knows.times = knows.weights = None

    def job(ctx):
        tables = {
            BUYS: dataset(ctx, who=NAMES[buys.src], dst=SPARSE[buys.dst], price=buys.weights),
            KNOWS: dataset(ctx, src=NAMES[knows.src], dst=NAMES[knows.dst]),
        }
        nodes = {"item": dataset(ctx, id=SPARSE[:35]), "shop": dataset(ctx, name=["b", "a"])}
        options = {"src": {BUYS: "who"}, "weights": {BUYS: "price"}, "edge_attrs": {BUYS: ["dst"]}}
        with sm.HeteroGraph.from_datasets(tables, **options, renumber=True, nodes=nodes) as h:
            assert h.num_nodes == {"user": 100, "item": 35, "shop": 2}
            check_graph(h[BUYS], buys, 100, 35)
            check_graph(h[KNOWS], knows, 100)
            check(h[BUYS].edge_attrs["dst"], SPARSE[buys.dst])
            for type, ids in {
                "user": NAMES,
                "item": SPARSE[:35],
                "shop": np.array([*"ab"]),
            }.items():
                check_map(h.node_map[type], ids.tolist())
        plain = {BUYS: dataset(ctx, **buys.columns)}
        with sm.HeteroGraph.from_datasets(plain, weights="weights", num_nodes={"item": 50}) as h:
            check_graph(h[BUYS], buys, 40, 50)

    ranks.run(job)


@pytest.mark.slow
def test_bad_datasets_are_refused_on_all_ranks_and_leave_nothing(pair):
    def job(ctx):
        def last(value, others=1):
            return [others] * 5 + [value]

        def bad(kind, words, *args, **options):
            refused(kind, words, sm.Graph.from_dataset, ds, *args, **options)

        def bad_types(kind, words, edges, **options):
            refused(kind, words, sm.HeteroGraph.from_datasets, edges, **options)

        faulty = {
            "null": last(None),
            "minus": last(-1),
            "nan": last(np.nan),
            "text": last("b", "a"),
        }
        ds, ones = dataset(ctx, src=last(1), dst=last(7), **faulty), dataset(ctx, id=last(1))
        with leaving_nothing(ctx):
            bad(KeyError, "no column 'from' in the dataset; it has src", "from")
            bad(KeyError, "no column 'cost'", edge_attrs=["cost"])
            bad(TypeError, "with a string", weights=[1.0])
            bad(TypeError, "'text' .* is string, but node ids are integers; renumber", "text")
            bad(TypeError, "'nan' .* is double, but node ids", "nan", renumber=True)
            bad(TypeError, "other ids of those nodes are string", "text", renumber=True)
            bad(TypeError, "is string, but weights are numbers", weights="text")
            bad(TypeError, "'text'", edge_attrs=["text"])
            for options in {"dst": "null"}, {"times": "null"}, {"src": "null", "renumber": True}:
                bad(ValueError, "column 'null' of the dataset has a null", **options)
            bad(ValueError, "'null' .* null", edge_attrs=["minus", "null"], renumber=True)
            bad(IndexError, "column 'minus' of the dataset has node -1", "minus")
            bad(IndexError, "column 'dst' .* node 7, but there are only 7", num_nodes=7)
            bad(ValueError, "column 'minus' of the dataset has -1.0", weights="minus")
            bad(ValueError, "column 'nan' of the dataset has a NaN", times="nan")
            bad(ValueError, "'dst' .* has 7, which is not among", renumber=True, nodes=ones)
            bad(
                ValueError, "'null' of the nodes has a null", renumber=True, nodes=ds.select("null")
            )
            bad(KeyError, "no column 'id' in the nodes", renumber=True, nodes=ds)
            bad(ValueError, "nodes is for renumber=True", nodes=ones)
            bad(ValueError, "in place of num_nodes", renumber=True, num_nodes=9)
            bad(ValueError, "all ranks must give the same", renumber=bool(ctx.rank))
            bad(ValueError, "all ranks must give the same", ["src", "dst"][ctx.rank])
            refused(TypeError, "must be a dataset", sm.Graph.from_dataset, pa.table({"src": [0]}))
            bad_types(KeyError, "no edge type .*knows", {BUYS: ds}, times={KNOWS: "src"})
            bad_types(TypeError, "dataset of .*knows.* must be a dataset", {BUYS: ds, KNOWS: None})
            bad_types(TypeError, "nodes must be a dict", {BUYS: ds}, renumber=True, nodes=ones)

    pair.run(job)
