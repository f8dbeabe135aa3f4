"""What each release stored must open, whole, with these values. No sample may ever change."""

import secrets
import shutil
from datetime import date
from decimal import Decimal
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from tests.store.arrays import host
from tests.stored.writing import BUYS, KNOWS, SAMPLES, WRITERS
from tests.workers import needs

RECORDS = {
    "id": [0, 1, -1, 1 << 40, None],
    "word": ["", "a", "spanmem", "eight by", "naïve café"],
    "price": [Decimal("1.50"), None, 0, -3, 99],
    "days": [[date(2024, 2, 29)], [], None, [None], [date(1969, 12, 31), date(1970, 1, 1)]],
}
TYPES = [pa.int64(), pa.string(), pa.decimal128(9, 2), pa.list_(pa.date32())]
ROWS = [[1, 2], [3, 4], [5, 6]]
STEPPED = [[0.5, 2.5], [3, 4], [4.5, 5.5]]
SQUARES = [[1, 4], [0, 0], [0.25, 0.25]]
STEPS = [[1], [0], [1]]
ADAM = {"exp_avg": [[1, -2], [0, 0], [0.5, 0.5]], "exp_avg_sq": SQUARES, "step": STEPS}


@pytest.fixture(params=sorted(SAMPLES.iterdir()), ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(params=[1, 2], ids="{}ranks".format)
def run(request, sessions, device):
    return sessions(device, request.param).run


def check(store, wanted, dtype="float32", keys=None):
    """All of a tensor's rows, or those of a key-value store's keys."""
    found = store.gather(np.arange(store.shape[0])) if keys is None else store.get(keys)[0]
    assert host(found).dtype.name == dtype
    np.testing.assert_allclose(host(found).astype("f8"), wanted, atol=1e-6)


def check_records(ds, order):
    found = ds.collect()
    assert found.schema.types == TYPES
    assert found.to_pydict() == {name: [v[i] for i in order] for name, v in RECORDS.items()}


def uploaded(folder):
    """Its name on an object store, and that store. Each rank has a copy."""
    memory, name = fsspec.filesystem("memory"), sm.broadcast(f"/{secrets.token_hex(4)}")
    memory.pipe({f"{name}/{path.name}": path.read_bytes() for path in folder.iterdir()})
    return name, memory


def test_this_version_has_its_samples_and_each_is_opened_here():
    names = {write.__name__ for write in WRITERS}
    found = {path.name for path in (SAMPLES / sm.__version__).glob("*")}
    assert found >= names, "run python -m tests.stored.writing, and commit what it writes"
    source = Path(__file__).read_text()
    assert [path for path in SAMPLES.glob("*/*") if f'"{path.name}"' not in source] == []


def test_output_folders(run, release):
    def job(ctx):
        check_records(sm.read_parquet(release / "output_in_order"), range(5))
        check_records(sm.read_parquet(release / "output_by_key"), [3, 4, 0, 1, 2])
        name, memory = uploaded(release / "output_on_object_store")
        check_records(sm.read_parquet(name, filesystem=memory), [0, 3, 1, 2, 4])

    run(job)


def test_a_folders_partitioning_is_right_and_is_trusted_from_format_2(run, release):
    def job(ctx):
        keys = pa.table({"id": pa.array([] if ctx.rank else RECORDS["id"], "int64")})
        new = sm.from_arrow(keys).shuffle("id", 4)
        both = sm.read_parquet(release / "output_by_key").join(new, on="id", nulls_equal=True)
        return both.count(), both.explain()

    count, plan = run(job)[0]
    is_format_2 = (release / "output_by_key" / "spanmem-manifest.parquet").exists()
    assert count == 5 and ("broadcast" not in plan) == is_format_2, plan
    files = sorted((release / "output_by_key").glob("part-*.parquet"))
    ids = [pq.read_table(file)["id"].to_pylist() for file in files]
    assert ids == [[], [1 << 40], [None], [0, 1, -1]]


def test_outputs_and_checkpoints_can_be_overwritten(ctx, release, tmp_path):
    for sample in ("output_by_key", "tensor_of_two_blocks"):
        shutil.copytree(release / sample, tmp_path / sample)
    places = [(tmp_path / "output_by_key", None), uploaded(release / "output_on_object_store")]
    for folder, system in places:
        rows = sm.read_parquet(folder, filesystem=system).sort("id")
        rows.write_parquet(folder, overwrite=True, filesystem=system)
        check_records(sm.read_parquet(folder, filesystem=system), [2, 0, 1, 3, 4])
    places = [
        (tmp_path / "tensor_of_two_blocks", None),
        uploaded(release / "tensor_on_object_store"),
    ]
    for folder, system in places:
        with sm.DistTensor((1, 2), "float32") as x:
            x.save(folder, overwrite=True, filesystem=system)
        with sm.DistTensor.load(folder, filesystem=system) as x:
            check(x, [[0, 0]])


def test_tensors(run, release):
    def job(ctx):
        with sm.DistTensor.load(release / "tensor_of_two_blocks") as x:
            check(x, np.arange(66_000) % 251, "uint8")
        name, memory = uploaded(release / "tensor_on_object_store")
        with sm.DistTensor.load(name, filesystem=memory) as x:
            check(x, [[1.5, -2], [0, 256]], "bfloat16")
        with sm.DistTensor.load(release / "tensor_with_adam") as x:
            check(x, STEPPED)
        with sm.DistTensor.from_parquet(release / "tensor_as_parquet") as x:
            check(x, ROWS, "int16")
        with sm.DistTensor.from_npy(release / "tensor_as_npy" / "x.npy") as x:
            check(x, ROWS, "int16")

    run(job)


def test_a_key_value_store(run, release):
    def job(ctx):
        with sm.KVStore.load(release / "kv_of_unsigned_keys") as kv:
            keys = np.array([0, 7, 8, 2**64 - 1], "uint64")
            check(kv, [[0, 1], [2, 3], [0, 0], [6, 7]], "int32", keys)
            return kv.items()[0].tolist()

    assert sorted(key for keys in run(job) for key in keys) == [0, 7, 2**64 - 1]


def check_trained(embedding, optimizer, rows, states, keys=None):
    check(embedding.store, rows, keys=keys)
    for name, values in states.items():
        dtype = "int32" if name == "step" else "float32"
        check(optimizer.row_state(embedding, name), values, dtype, keys)


@needs("torch")
@pytest.mark.parametrize(
    ("sample", "kind", "options", "rows", "states"),
    [
        ("tensor_with_adam", "Adam", {}, STEPPED, ADAM),
        (
            "tensor_with_sgd",
            "SGD",
            {"momentum": 0.5},
            [[0, 4], [3, 4], [4.5, 5.5]],
            {"momentum_buffer": [[2, -4], [0, 0], [1, 1]]},
        ),
        (
            "tensor_with_adagrad",
            "Adagrad",
            {"lr_decay": 0.5},
            STEPPED,
            {"sum": [[4, 16], [0, 0], [1, 1]], "step": STEPS},
        ),
        ("tensor_with_rmsprop", "RMSprop", {}, [[0, 3], [3, 4], [4, 5]], {"square_avg": SQUARES}),
    ],
)
def test_optimizers_go_on_from_their_state(run, release, sample, kind, options, rows, states):
    def job(ctx):
        embedding = sm.torch.Embedding.load(release / sample)
        with embedding.store:
            check_trained(embedding, getattr(sm.torch, kind)(embedding, **options), rows, states)

    run(job)


@needs("torch")
def test_an_embedding_over_keys_keeps_its_state_and_its_init(run, release):
    def job(ctx):
        embedding = sm.torch.Embedding.load(release / "kv_with_adam")
        with embedding.store as kv, sm.KVStore(2, "float32") as other:
            check_trained(embedding, sm.torch.Adam(embedding), STEPPED, ADAM, [-9, 4, 1 << 40])
            assert kv.count() == 3
            alike = sm.torch.Embedding.from_store(other, init=0.25, seed=7)
            assert embedding([11]).tolist() == alike([11]).tolist() != [[0, 0]]

    run(job)


@needs("torch")
def test_wholegraphs_parts(run, release):
    def job(ctx):
        embedding = sm.torch.Embedding(3, 2)
        with embedding.store:
            optimizer = sm.torch.Adam(embedding, betas=(0.5, 0.75))
            embedding.read_parts(release / "parts_with_adam" / "x")
            check_trained(embedding, optimizer, STEPPED, ADAM)

    run(job)


def edges(g, seeds, **options):
    """Each one's source, target and id."""
    s = g.sample(seeds, [-1], **options)
    return list(
        zip(*(a.tolist() for a in (s.nodes[s.row], s.nodes[s.col], s.edge_ids)), strict=True)
    )


def test_graphs(run, release):
    def job(ctx):
        with sm.Graph.load(release / "graph") as g:
            assert g.node_map.collect().to_pydict() == {
                "id": ["al", "bo", "cy"],
                "index": [0, 1, 2],
            }
            assert edges(g, [0, 1, 2]) == [(1, 0, 0), (2, 0, 3), (2, 1, 1), (0, 1, 2)]
            check(g.node_attrs["x"], ROWS)
            check(g.edge_attrs["cost"], [[1, 2], [1, 2], [1, 2], [3, 4]], "int64")
            check(g.adjacency.weights, [0.5, 4, 1, 2], "float64")
            check(g.adjacency.times, [10, 40, 20, 30], "int64")
        with sm.Graph.load(release / "graph_from_csr") as g:
            assert (g.num_nodes, g.node_map) == ((5, 2), None)
            check(g.offsets, [0, 2, 3], "int64")
            check(g.neighbours, [4, 0, 3], "int32")
            assert g.sample([1, 0], [-1]).edge_ids.tolist() == [2, 0, 1]

    run(job)


def test_a_heterogeneous_graph(run, release):
    def job(ctx):
        with sm.HeteroGraph.load(release / "hetero_graph") as h:
            ids = {kind: ds.collect()["id"].to_pylist() for kind, ds in h.node_map.items()}
            assert ids == {"user": ["al", "bo", "cy"], "item": [-5, 70], "shop": [1, 3]}
            assert h.edge_types == [BUYS, KNOWS]
            check(h[BUYS].offsets, [0, 1, 3], "int64")
            check(h[BUYS].neighbours, [1, 1, 0], "int32")
            check(h[BUYS].adjacency.edge_ids, [2, 0, 1], "int32")
            check(h[BUYS].adjacency.weights, [3.5, 1.5, 2.5], "float64")
            check(h[BUYS].edge_attrs["price"], [1.5, 2.5, 3.5], "float64")
            assert edges(h[KNOWS], [0, 1, 2]) == [(2, 0, 1), (0, 1, 0)]
            check(h.node_attrs["item"]["x"], [[1, 2], [3, 4]])

    run(job)
