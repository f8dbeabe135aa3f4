"""Lists of edges, and what NumPy makes of them, for the tests of building and of files."""

import gc
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

import spanmem as sm


@dataclass
class Edges:
    src: np.ndarray
    dst: np.ndarray
    weights: np.ndarray | None = None
    times: np.ndarray | None = None

    @classmethod
    def random(cls, count, sources, targets=None, seed=0):
        rng = np.random.default_rng(seed)
        ends = (rng.integers(0, max(n, 1), count) for n in (sources, targets or sources))
        return cls(*ends, rng.random(count, np.float32), rng.integers(-50, 50, count))

    @property
    def columns(self):
        return {name: values for name, values in vars(self).items() if values is not None}

    def share(self, ctx):
        return {name: own(ctx, values) for name, values in self.columns.items()}


def own(ctx, rows):
    """Uneven shares, of which the second of three is empty."""
    bounds = {1: [0, 6], 2: [0, 5, 6], 3: [0, 2, 2, 6], 4: [0, 2, 2, 5, 6]}[ctx.size]
    return rows[len(rows) * bounds[ctx.rank] // 6 : len(rows) * bounds[ctx.rank + 1] // 6]


def dataset(ctx, **columns):
    return sm.from_arrow(own(ctx, pa.table(columns)))


def everything(tensor):
    return tensor.gather(np.arange(len(tensor)))


def check_graph(graph, edges, sources, targets=None):
    """Against a stable sort. Each rank looks at the rows that it holds."""
    targets, found = sources if targets is None else targets, graph.adjacency
    order = np.argsort(edges.dst, kind="stable")
    offsets = np.append(0, np.bincount(edges.dst, minlength=targets).cumsum())
    assert (graph.num_sources, graph.num_targets, graph.num_edges) == (sources, targets, len(order))
    nodes = found.offsets.local_range
    places = range(*offsets[np.minimum([nodes.start, nodes.stop], targets)])
    same(found.offsets, offsets[nodes.start : nodes.stop], nodes)
    order = order[places.start : places.stop]
    same(found.neighbours, edges.src[order].astype(np.int32 if sources < 2**31 else "i8"), places)
    same(found.edge_ids, order.astype(np.int32), places)
    for name in "weights", "times":
        if (wanted := getattr(edges, name)) is None:
            assert getattr(found, name) is None
        else:
            same(getattr(found, name), wanted[order], places)
    assert found.aligned


def same(tensor, wanted, rows):
    found = tensor.read_local(rows.start, rows.stop)
    assert (tensor.local_range, found.dtype) == (rows, wanted.dtype)
    equal = np.array_equal(found, wanted)  # apart, so that pytest prints no arrays
    assert equal


@contextmanager
def leaving_nothing(ctx):
    """Tensors must be closed by then. Spillable rows may wait for the collector."""

    def spillable():
        gc.collect()
        runtime.memory.collect()
        # Reading an input may leave a copy of it in a second tier.
        buffers = {buffer for tier in runtime.memory._residents.values() for buffer in tier}
        return sum(buffer.nbytes for buffer in buffers)

    def open_stores():
        return {store for store in runtime.stores if not store.closed}

    runtime = ctx.runtime
    before, stores = spillable(), open_stores()
    yield
    assert open_stores() <= stores
    assert spillable() <= before
