"""``python -m tests.stored.writing`` writes the samples that this version does not have yet.

Those that are there stand for what users have stored, so they are never written again.
"""

import shutil
from datetime import date
from decimal import Decimal
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa

import spanmem as sm

SAMPLES = Path(__file__).with_name("samples")
BUYS, KNOWS = ("user", "buys", "item"), ("user", "knows", "user")
TABLE = pa.table(
    {
        "id": [0, 1, -1, 1 << 40, None],
        "word": ["", "a", "spanmem", "eight by", "naïve café"],
        "price": pa.array([Decimal("1.50"), None, 0, -3, 99], pa.decimal128(9, 2)),
        "days": [[date(2024, 2, 29)], [], None, [None], [date(1969, 12, 31), date(1970, 1, 1)]],
    }
)


def dataset(ctx, table=TABLE):
    table = pa.table(table)
    start, stop = (len(table) * rank // ctx.size for rank in (ctx.rank, ctx.rank + 1))
    return sm.from_arrow(table[start:stop])


def tensor(rows, dtype="float32", **options):
    x = sm.DistTensor(np.shape(rows), dtype, **options)
    x.scatter(np.arange(len(rows)), np.asarray(rows).astype(x.dtype))
    return x


def trained(kind, embedding=None, ids=(0, 2), **options):
    """One step, in which two rows' gradients sum to (2, -4) and (1, 1)."""
    import torch

    embedding = embedding or sm.torch.Embedding.from_store(tensor([[1, 2], [3, 4], [5, 6]]))
    optimizer = getattr(sm.torch, kind)(embedding, lr=0.5, grad_reduce="sum", **options)
    gradients = torch.tensor([[2.0, -4], [1, 1]]) / sm.all_reduce(1)
    (embedding(torch.tensor(ids)) * gradients).sum().backward()
    optimizer.step()
    return embedding, optimizer


def on_an_object_store(folder, write):
    """Then copied here, with the names that it has there."""
    memory = fsspec.filesystem("memory")
    write(f"/{folder.name}", filesystem=memory)
    folder.mkdir(exist_ok=True)
    for path in memory.find(f"/{folder.name}"):
        memory.get_file(path, str(folder / Path(path).name))


def output_by_key(ctx, path):
    dataset(ctx).shuffle("id", 4).write_parquet(path)


def output_in_order(ctx, path):
    dataset(ctx).write_parquet(path)


def output_on_object_store(ctx, path):
    if alone := ctx.split(None if ctx.rank else 0):
        on_an_object_store(path, sm.from_arrow(TABLE, ctx=alone).shuffle("word", 2).write_parquet)


def tensor_on_object_store(ctx, path):
    if alone := ctx.split(None if ctx.rank else 0):
        on_an_object_store(path, tensor([[1.5, -2], [0, 256]], "bfloat16", ctx=alone).save)


def tensor_of_two_blocks(ctx, path):
    tensor(np.arange(66_000) % 251, "uint8", partition=[66_000, 0]).save(path)


def tensor_with_adam(ctx, path):
    trained("Adam", betas=(0.5, 0.75))[0].save(path)


def tensor_with_sgd(ctx, path):
    trained("SGD", momentum=0.5)[0].save(path)


def tensor_with_adagrad(ctx, path):
    trained("Adagrad", lr_decay=0.5)[0].save(path)


def tensor_with_rmsprop(ctx, path):
    trained("RMSprop", alpha=0.75)[0].save(path)


def tensor_as_parquet(ctx, path):
    tensor([[1, 2], [3, 4], [5, 6]], "int16").to_parquet(path)


def tensor_as_npy(ctx, path):
    path.mkdir(exist_ok=True)
    tensor([[1, 2], [3, 4], [5, 6]], "int16").to_npy(path / "x.npy")


def parts_with_adam(ctx, path):
    path.mkdir(exist_ok=True)
    embedding, _optimizer = trained("Adam", betas=(0.5, 0.75))
    embedding.to_parts(path / "x")


def kv_of_unsigned_keys(ctx, path):
    kv = sm.KVStore(2, "int32")
    kv.put(np.array([0, 7, 8, 2**64 - 1], "uint64"), np.arange(8, dtype="int32").reshape(4, 2))
    kv.delete(np.array([8], "uint64"))
    kv.save(path)


def kv_with_adam(ctx, path):
    kv = sm.KVStore(2, "float32")
    kv.put([-9, 4, 1 << 40], np.array([[1, 2], [3, 4], [5, 6]], "float32"))
    embedding = sm.torch.Embedding.from_store(kv, init=0.25, seed=7)
    trained("Adam", embedding, (-9, 1 << 40), betas=(0.5, 0.75))[0].save(path)


def graph(ctx, path):
    edges = {"src": ["bo", "cy", "al", "cy"], "dst": ["al", "bo", "bo", "al"]}
    edges |= {"weight": [0.5, 1, 2, 4], "at": [10, 20, 30, 40], "cost": [[1, 2]] * 3 + [[3, 4]]}
    columns = {"weights": "weight", "times": "at", "edge_attrs": ["cost"]}
    g = sm.Graph.from_dataset(dataset(ctx, edges), renumber=True, **columns)
    g.node_attrs["x"] = tensor([[1, 2], [3, 4], [5, 6]])
    g.save(path)


def graph_from_csr(ctx, path):
    offsets, neighbours = tensor([0, 2, 3], "int64"), tensor([4, 0, 3], "int32")
    sm.Graph.from_csr(offsets, neighbours, num_sources=5).save(path)


def hetero_graph(ctx, path):
    buys = dataset(ctx, {"src": ["bo", "al", "bo"], "dst": [70, 70, -5], "price": [1.5, 2.5, 3.5]})
    knows = dataset(ctx, {"src": ["al", "cy"], "dst": ["bo", "al"]})
    columns = {"weights": {BUYS: "price"}, "edge_attrs": {BUYS: ["price"]}}
    nodes = {"shop": dataset(ctx, {"id": [3, 1]})}
    h = sm.HeteroGraph.from_datasets(
        {BUYS: buys, KNOWS: knows}, renumber=True, nodes=nodes, **columns
    )
    h.node_attrs["item"]["x"] = tensor([[1, 2], [3, 4]])
    h.save(path)


WRITERS = [
    output_by_key,
    output_in_order,
    output_on_object_store,
    tensor_on_object_store,
    tensor_of_two_blocks,
    tensor_with_adam,
    tensor_with_sgd,
    tensor_with_adagrad,
    tensor_with_rmsprop,
    tensor_as_parquet,
    tensor_as_npy,
    parts_with_adam,
    kv_of_unsigned_keys,
    kv_with_adam,
    graph,
    graph_from_csr,
    hetero_graph,
]


def main():
    (folder := SAMPLES / sm.__version__).mkdir(parents=True, exist_ok=True)
    with sm.Session(ranks=2, device="cpu") as session:
        for write in WRITERS:
            if not (path := folder / write.__name__).exists():
                try:
                    session.run(write, path)
                except BaseException:
                    shutil.rmtree(path, ignore_errors=True)
                    raise
                print("wrote", path)


if __name__ == "__main__":
    main()
