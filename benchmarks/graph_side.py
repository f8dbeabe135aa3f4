"""Our side of the graph cases. A job builds the graph once, and measures each way to use it."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, product
from typing import Any

import spanmem as sm
from benchmarks.graph_work import FANOUTS, Layers, Work

Outcome = tuple[float, list[float]]


def _graph(work: Work) -> sm.Graph:
    return sm.Graph.from_edges(*work.edges(), work.nodes, layout="continuous", location="cuda")


def _told(what: str, outcome: Outcome) -> Outcome:
    print(f"spanmem, {what}: {outcome[0] * 1e3:.3f} ms", file=sys.stderr)
    return outcome


def _of_blocks(blocks: list[Any]) -> Layers:
    edges, targets = [b.edge_index for b in blocks], [b.num_targets for b in blocks]
    return Layers(blocks[0].nodes, edges, targets)


def _of_batch(batch: Any) -> Layers:
    """A layer needs the hops that lead to its targets, and those come first."""
    edges = [batch.edge_index[:, :count] for count in accumulate(batch.num_sampled_edges)]
    targets = list(accumulate(batch.num_sampled_nodes[:-1]))
    return Layers(batch.n_id, edges[::-1], targets[::-1])


def sample(ctx: sm.Context, scale: float = 1.0) -> dict[tuple[int, str], Outcome]:
    """By the number of seeds, and the option that is on, if any."""
    work, found = Work(ctx.device, scale), {}
    with _graph(work) as plain, plain.with_weights(work.weights()) as graph:
        for batch, option in product([1024, 8192], ["", "edge_ids", "weighted"]):
            options = {name: name == option for name in ("edge_ids", "weighted")}
            call = partial(graph.sample_blocks, fanouts=FANOUTS, **options)
            outcome = work.time_sampling(call, _of_blocks, work.seed_batches(batch))
            found[batch, option] = _told(f"{batch} seeds, {options}", outcome)
    return found


def train(ctx: sm.Context, scale: float = 1.0) -> dict[str, Outcome]:
    """By what feeds the model: "blocks" in a plain loop, as the peer does, or the "loader"."""
    from benchmarks.graph_training import BATCH, Batch, shuffled, time_epochs
    from spanmem.pyg import FeatureStore, GraphStore, NeighborLoader

    work = Work(ctx.device, scale)
    (features, labels), seeds = work.features_and_labels(), work.training_seeds()
    placed = partial(sm.DistTensor, layout="continuous", location="cuda")
    with (
        _graph(work) as graph,
        placed(features.shape, features.dtype) as x,
        placed(labels.shape, labels.dtype) as y,
    ):
        store = FeatureStore()
        for name, tensor, values in [("x", x, features), ("y", y, labels)]:
            tensor.local().copy_(values)
            store[None, name, None] = tensor
        stores = store, GraphStore.from_graph(graph)
        loader = NeighborLoader(stores, FANOUTS, seeds, batch_size=BATCH, shuffle=True)

        def by_blocks() -> Iterator[Batch]:
            for batch in shuffled(seeds):
                layers = _of_blocks(graph.sample_blocks(batch, FANOUTS, edge_ids=False))
                yield x.gather(layers.nodes, check=False), layers, labels[batch]

        def by_loader() -> Iterator[Batch]:
            for batch in loader:
                yield batch.x, _of_batch(batch), batch.y[: batch.batch_size]

        feeds = {"blocks": by_blocks, "loader": by_loader}
        return {name: _told(name, time_epochs(work, epoch)) for name, epoch in feeds.items()}
