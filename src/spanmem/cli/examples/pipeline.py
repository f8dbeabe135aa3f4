"""From Parquet files to a trained graph model, on Dask workers with a quarter of the memory needed.

    python pipeline.py [--size 512MiB] [--workers 2] [--device auto]

Dask's results, the joins, the graph and its features all share each worker's one budget. The only
files are the input, which is made up here, and the checkpoint.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from dask.utils import format_bytes, parse_bytes
from distributed import Client

import spanmem as sm

try:
    import torch
    from torch_geometric.nn import GraphSAGE

    from spanmem.pyg import FeatureStore, GraphStore, NeighborLoader
    from spanmem.torch import Adam, Embedding
except ModuleNotFoundError as error:
    raise ImportError(f"{error.name} is missing; run pip install torch torch-geometric") from None

WIDTH = 128  # features of each user
FOLLOWS = 32  # rows of edges for each user
CLASSES = 4  # possible labels
USER_BYTES = 16 + 4 * WIDTH + 16 * FOLLOWS
LEAST_BYTES = 16 << 20  # of data and of budget, for each worker
LEARNED = 8  # the embedding's width
BATCH = 128  # seeds of each rank in a step
STEPS = 30  # in each run of training


# Dask's tasks.


def features_in(file: Path, device: str) -> Any:
    """Read a file's features into a matrix on the device."""
    lists = pq.read_table(file, columns=["features"])["features"].combine_chunks()
    features = np.array(lists.flatten()).reshape(-1, WIDTH)
    if device == "cuda":
        import cupy

        return cupy.asarray(features)
    return features


def moments_of(features: Any) -> Any:
    """Return the mean and the mean square of each feature."""
    return [on_host(features.mean(0)), on_host((features**2).mean(0))]


# The stages. Each runs on every rank, and leaves what it makes in ctx.state.


def clean(ctx: sm.Context, folder: Path) -> tuple[int, int]:
    """Keep each edge once, and only if both of its users exist."""
    users = sm.read_parquet(folder / "users").select("id")
    follows = sm.read_parquet(folder / "follows")
    edges = follows
    for end in ("src", "dst"):
        edges = edges.join(users, left_on=end, right_on="id", how="semi")
    edges = edges.distinct().persist()
    ctx.state["edges"] = edges
    return edges.count(), follows.count()


def build(ctx: sm.Context, folder: Path) -> str:
    """Number the users from 0, and put their features and labels in that order."""
    users = sm.read_parquet(folder / "users")
    with ctx.state.pop("edges") as edges:
        graph = sm.Graph.from_dataset(edges, renumber=True, nodes=users)
    ctx.state["graph"] = graph
    assert graph.node_map is not None
    with users.join(graph.node_map, on="id").persist() as rows:
        for name, column in {"y": "label", "x": "features"}.items():
            graph.node_attrs[name] = sm.DistTensor.from_dataset(rows, column, ids="index")
    places = f"edges on {graph.location!r} and features on {graph.node_attrs['x'].location!r}"
    return f"{graph.num_nodes:,} nodes, with {places}"


def start(ctx: sm.Context) -> None:
    rows = ctx.state["graph"].num_nodes
    ctx.state["trainer"] = Trainer(ctx, Embedding(rows, LEARNED, init=0.1, seed=0))


def train(ctx: sm.Context, mean: Any, deviation: Any) -> list[float]:
    """Take some steps on users that no earlier run began from, and give their losses."""
    graph, trainer = ctx.state["graph"], ctx.state["trainer"]
    mean, deviation = (torch.tensor(values, device=ctx.device) for values in (mean, deviation))
    order = np.random.default_rng(0).permutation(graph.num_nodes)
    seeds = torch.tensor(order[trainer.seen :][: STEPS * BATCH * ctx.size])
    trainer.seen += len(seeds)
    stores = FeatureStore(), GraphStore.from_graph(graph)
    with NeighborLoader(stores, [5, 5], seeds, batch_size=BATCH, seed=0) as loader:
        return [trainer.step(batch, (batch.x - mean) / deviation) for batch in loader]


def save(ctx: sm.Context, folder: Path) -> None:
    trainer = ctx.state["trainer"]
    ctx.state["graph"].save(folder / "graph")  # with its features, labels and users' ids
    trainer.embedding.save(folder / "embedding")  # with its optimizer's state
    if ctx.rank == 0:
        dense = trainer.model.state_dict(), trainer.dense.state_dict(), trainer.seen
        torch.save(dense, folder / "model.pt")


def resume(ctx: sm.Context, folder: Path) -> None:
    ctx.state["graph"] = sm.Graph.load(folder / "graph")
    trainer = Trainer(ctx, Embedding.load(folder / "embedding"))
    ctx.state["trainer"] = trainer
    weights, moments, trainer.seen = torch.load(folder / "model.pt", map_location="cpu")
    trainer.model.load_state_dict(weights)
    trainer.dense.load_state_dict(moments)


class Trainer:
    """GraphSAGE, whose weights every rank has, over an embedding whose rows they share out."""

    def __init__(self, ctx: sm.Context, embedding: Embedding) -> None:
        torch.manual_seed(0)
        self.model = GraphSAGE(WIDTH + LEARNED, 32, 2, CLASSES).to(ctx.device)
        self.dense = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.embedding = embedding
        self.sparse = Adam(embedding, lr=0.01)
        self.ranks = ctx.size
        self.seen = 0  # users that have served as seeds

    def step(self, batch: Any, features: Any) -> float:
        inputs = torch.cat([features, self.embedding(batch.n_id)], 1)
        scores = self.model(inputs, batch.edge_index)[: batch.batch_size]
        loss = torch.nn.functional.cross_entropy(scores, batch.y[: batch.batch_size])
        loss.backward()
        for weights in self.model.parameters():
            weights.grad = sm.all_reduce(weights.grad) / self.ranks
        for optimizer in (self.dense, self.sparse):
            optimizer.step()
            optimizer.zero_grad()
        return float(sm.all_reduce(loss.item())) / self.ranks


def main(size: str = "512MiB", workers: int | None = None, device: str | None = None) -> None:
    """Run the stages on ``workers``, and resume on one fewer. Exits if a check fails."""
    workers = max(torch.cuda.device_count(), 2) if workers is None else workers
    data_bytes = parse_bytes(size)
    if workers < 2 or data_bytes < workers * LEAST_BYTES:
        raise ValueError(f"cannot run {size} on {workers}; give 2 workers or more, and 16MiB each")
    device = device or os.environ.get("SPANMEM_DEVICE") or "auto"
    if device == "auto":
        device = "cuda" if torch.cuda.device_count() else "cpu"
    budget = max(data_bytes // 4 // workers, LEAST_BYTES)
    budgets = {"device": budget, "host": 4 * budget} if device == "cuda" else {"host": budget}
    print(
        f"{size} of data, on {workers} workers that each have {describe_sizes(budgets)}", flush=True
    )
    options: dict[str, Any] = {f"{tier}_memory": nbytes for tier, nbytes in budgets.items()}
    options |= {"n_workers": workers, "device": device, "dashboard_address": "127.0.0.1:0"}
    with (
        tempfile.TemporaryDirectory(prefix="spanmem-pipeline-") as scratch,
        sm.LocalCUDACluster(**options) as cluster,
        Client(cluster) as client,
    ):
        parts = 32 * workers
        shape = {"parts": parts, "users": data_bytes // USER_BYTES // parts}
        client.gather(client.map(make_up, range(parts), folder=Path(scratch), **shape))
        run_stages(client, Path(scratch), workers)
        stats = sm.run(sm.Context.stats, client=client)
    peaks = {tier: max(getattr(s, f"peak_{tier}_bytes") for s in stats) for tier in budgets}
    print(f"The most that a worker took was {describe_sizes(peaks)}")
    check(all(peaks[tier] <= budgets[tier] for tier in budgets), "that is within its budget")


def run_stages(client: Client, folder: Path, workers: int) -> None:
    files = sorted((folder / "users").iterdir())
    edges = expected_edges(folder)
    with sm.Session(client=client, ranks=workers) as session:
        with stage(session, "Dask keeps the features, and finds their mean and deviation"):
            held = client.map(features_in, files, device=session.device)
            mean, square = np.mean(client.gather(client.map(moments_of, held)), 0)
            scale = mean, np.sqrt(square - mean**2)
        with stage(session, "Joining and deduplicating the edges"):
            print("  {:,} of {:,} are left".format(*session.run(clean, folder)[0]))
        with stage(session, "Building the graph and its features"):
            print(f"  {session.run(build, folder)[0]}")
            check(session.run(digest_edges)[0] == edges, "its edges are those that NumPy finds")
        with stage(session, f"Training on {workers} ranks"):
            session.run(start)
            first = session.run(train, *scale)[0]
            check(np.mean(first[-5:]) < first[0] / 2, f"the loss falls {describe_losses(first)}")
        with stage(session, "Saving the graph, the model and its optimizers"):
            session.run(save, folder)
            saved = session.run(digest_state)[0]

    with sm.Session(client=client, ranks=workers - 1) as session:
        with stage(session, f"Resuming on {workers - 1}"):
            session.run(resume, folder)
            check(session.run(digest_state)[0] == saved, "the model and optimizers are as saved")
            check(session.run(digest_edges)[0] == edges, "so are the edges")
            then = session.run(train, *scale)[0]
            check(np.mean(then) < np.mean(first[-15:]), f"the loss goes on {describe_losses(then)}")
        with stage(session, "Dask reads its results again"):
            wanted = [digest_rows(features_in(file, "cpu")) for file in files]
            check(client.gather(client.map(digest_rows, held)) == wanted, "they equal the files")


# The made-up input.


def make_up(part: int, folder: Path, parts: int, users: int) -> None:
    """Write one file of users, and one of who follows whom.

    A user's own features say little of their label, but most of their followers share it. Edges
    also name closed accounts, which no file has, and a quarter repeat those of another file.
    """

    def follows(part: int, count: int) -> Any:
        rng = np.random.default_rng([1, part % parts])
        src, dst, luck = rng.integers(users * parts * 16 // 15, size=(count, 3)).T
        return np.where(luck % 5, src - src % CLASSES + dst % CLASSES, src), dst

    rng = np.random.default_rng([0, part])
    ids = rng.permutation(users) * parts + part
    ids += ids // 15  # every sixteenth id is a closed account
    labels = ids % CLASSES
    features = rng.standard_normal((users, WIDTH), np.float32) + np.eye(CLASSES, WIDTH)[labels]
    lists = pa.FixedSizeListArray.from_arrays(np.float32(3 * features + 10).ravel(), WIDTH)
    repeats = users * FOLLOWS // 4
    src, dst = np.hstack([follows(part, 3 * repeats), follows(part + 1, repeats)])
    tables = {
        "users": {"id": ids, "label": labels, "features": lists},
        "follows": {"src": src, "dst": dst},
    }
    for name, columns in tables.items():
        (folder / name).mkdir(exist_ok=True)
        pq.write_table(
            pa.table(columns), folder / name / f"{part:04}.parquet", use_dictionary=False
        )


# The checks. A digest is a sum of hashes, so ranks can each add their own in any order.


def on_host(array: Any) -> Any:
    return array.get() if hasattr(array, "get") else array


def digest(keys: Any) -> int:
    mixed = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return int((mixed ^ mixed >> np.uint64(29)).sum())


def digest_rows(rows: Any, first: int = 0) -> int:
    """Digest every bit of some 4-byte values, and their places, counted from row ``first``."""
    words = np.ascontiguousarray(on_host(rows)).view(np.uint32)
    places = np.arange(words.size) + first * words[:1].size
    return digest(places << 32 | words.ravel())


def expected_edges(folder: Path) -> int:
    """Return what `digest_edges` should give, by pyarrow and NumPy alone."""
    ids = np.sort(pq.read_table(folder / "users", columns=["id"])["id"])
    index = np.full(2 * len(ids), -1)
    index[ids] = np.arange(len(ids))
    found = []
    for file in (folder / "follows").iterdir():
        src, dst = (index[column.to_numpy()] for column in pq.read_table(file).columns)
        found.append((src << 32 | dst)[(src >= 0) & (dst >= 0)])
    keys = np.sort(np.concatenate(found))
    return digest(keys[np.diff(keys, prepend=-1) != 0])


def digest_edges(ctx: sm.Context) -> int:
    """Digest all the neighbours of every node, as the sampler gives them."""
    graph, total = ctx.state["graph"], 0
    for nodes in np.array_split(np.arange(graph.num_nodes), 128):
        found = graph.sample(nodes[ctx.rank :: ctx.size], fanouts=[-1])
        ids = found.nodes.astype(np.int64)
        total += digest(ids[found.row] << 32 | ids[found.col])
    return sum(sm.all_gather(total)) % 2**64


def digest_state(ctx: sm.Context) -> list[int]:
    """Digest the embedding, the model, and all that their optimizers know."""
    trainer = ctx.state["trainer"]
    embedding = trainer.embedding
    names = ("exp_avg", "exp_avg_sq", "step")
    stores = [embedding.store, *(trainer.sparse.row_state(embedding, name) for name in names)]
    shares = [digest_rows(s.local("torch").cpu().numpy(), s.local_range.start) for s in stores]
    moments = [value for state in trainer.dense.state.values() for value in state.values()]
    dense = [digest_rows(t.detach().cpu().numpy()) for t in (*trainer.model.parameters(), *moments)]
    return [sum(sm.all_gather(share)) % 2**64 for share in shares] + dense


def check(passed: object, claim: str) -> None:
    if not passed:
        sys.exit(f"  FAILED: {claim}")
    print(f"  checked: {claim}", flush=True)


# What is printed.


@contextmanager
def stage(session: sm.Session, task: str) -> Iterator[None]:
    """Say what a stage does, and then how long it took and what the ranks' workers spilled."""
    print(task, flush=True)
    before = session.run(sm.Context.stats)
    began = time.perf_counter()
    yield
    seconds = time.perf_counter() - began
    after = session.run(sm.Context.stats)

    def spilled(tier: str) -> int:
        field = f"spilled_to_{tier}_bytes"
        return sum(getattr(s, field) for s in after) - sum(getattr(s, field) for s in before)

    tiers = ("host", "disk") if session.device == "cuda" else ("disk",)
    amounts = " and ".join(f"{format_bytes(spilled(tier))} to the {tier}" for tier in tiers)
    print(f"  {seconds:.1f} s, spilled {amounts}", flush=True)


def describe_sizes(sizes: dict[str, int]) -> str:
    return " and ".join(f"{format_bytes(size)} of {tier} memory" for tier, size in sizes.items())


def describe_losses(losses: list[float]) -> str:
    return f"from {losses[0]:.2f} to {np.mean(losses[-5:]):.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", default="512MiB", help="of the data in memory")
    parser.add_argument("--workers", type=int, help="by default one a GPU, and at least 2")
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"])
    main(**vars(parser.parse_args()))
