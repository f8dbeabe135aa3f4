"""The store and graph cases on WholeGraph, in a process of its own.

Reads ``[job, options]`` as a line of JSON, and prints ``[note, seconds, answer]`` for each
measurement as it ends. An empty line says that it holds no table and waits for the next job.
"""

import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from benchmarks import store_work as work
from benchmarks.graph_work import FANOUTS, Layers, Work
from benchmarks.store_work import ROWS, WIDTH
from benchmarks.wholegraph_start import start

_PATIENCE_SECONDS = 120

Measurements = Iterator[tuple[str, float, list[Any]]]


class Jobs:
    """What they allocate is freed with ``stack``."""

    def __init__(self, wg: Any, stack: ExitStack) -> None:
        self._wg, self._stack = wg, stack

    def tensor(self, width: int, layout: str, location: str) -> Measurements:
        comm, shape = self._wg.get_global_communicator(), [ROWS, width]
        x = self._wg.create_wholememory_tensor(comm, layout, location, shape, torch.float32, None)
        self._stack.callback(self._wg.destroy_wholememory_tensor, x)
        _fill(x, location)
        yield "", *work.time_gather(x.gather, work.batches(ROWS))

    def embedding(self, width: int, layout: str, location: str, sms: int) -> Measurements:
        x = self._embedding(self._communicator(), layout, location, [ROWS, width], gather_sms=sms)
        yield "", *work.time_gather(x.gather, work.batches(ROWS))

    def cached(self, local: bool) -> Measurements:
        """A cache is local if it has a communicator to itself; at one rank no built-in one does."""
        comm = self._communicator()
        policy = self._wg.create_wholememory_cache_policy(
            self._communicator() if local else comm,
            memory_type="continuous",
            ratio=work.CACHED_SHARE,
        )
        x = self._embedding(comm, "continuous", "cpu", [ROWS, WIDTH], cache_policy=policy)
        work.warm_cache(x.gather)
        ids = work.batches(ROWS, zipf=True)
        # Frozen first, so that the batches are new to the cache both times.
        for adjust, note in [(False, ", frozen once warm"), (True, ", adjusting")]:
            x.set_adjust_cache(adjust)
            yield note, *work.time_gather(x.gather, ids)

    def adam(self, layout: str, zipf: bool) -> Measurements:
        x = self._embedding(self._communicator(), layout, "cuda", [work.TRAINED_ROWS, WIDTH])
        self._wg.create_wholememory_optimizer(x, "adam", {})

        def step(ids: torch.Tensor, gradients: torch.Tensor) -> None:
            x.add_gradients(ids, gradients)
            x.apply_gradients(work.LEARNING_RATE)  # the optimizer's step, less its barrier

        yield "", *work.time_adam(step, x.gather, zipf)

    def sample(self, layout: str, batch: int, weighted: bool) -> Measurements:
        graph = Work()
        sample = self._sampler(graph, layout, weighted)
        yield "", *graph.time_sampling(sample, _layers, graph.seed_batches(batch).int())

    def train(self, layout: str) -> Measurements:
        from benchmarks import graph_training

        graph = Work()
        sample = self._sampler(graph, layout)
        features, labels = graph.features_and_labels()
        x, seeds = self._copy(features, layout), graph.training_seeds().int()

        def epoch() -> Iterator[graph_training.Batch]:
            for batch in graph_training.shuffled(seeds):
                layers = _layers(sample(batch))
                yield x.gather(layers.nodes), layers, labels[batch]

        yield "", *graph_training.time_epochs(graph, epoch)

    def _sampler(self, graph: Work, layout: str, weighted: bool = False) -> Callable[[Any], Any]:
        """Its seeds must be int32, as the columns are."""
        src, dst = graph.edges()
        degrees = torch.bincount(dst, minlength=graph.nodes)
        offsets = torch.cat([degrees.new_zeros(1), degrees.cumsum(0)])
        order = dst.argsort(stable=True)
        structure = self._wg.GraphStructure()
        structure.set_csr_graph(self._copy(offsets, layout), self._copy(src[order].int(), layout))
        if name := "weight" if weighted else None:
            structure.set_edge_attribute(name, self._copy(graph.weights()[order], layout))
        return lambda seeds: structure.multilayer_sample_without_replacement(seeds, FANOUTS, name)

    def _copy(self, values: torch.Tensor, layout: str) -> Any:
        comm, shape = self._wg.get_global_communicator(), list(values.shape)
        x = self._wg.create_wholememory_tensor(comm, layout, "cuda", shape, values.dtype, None)
        self._stack.callback(self._wg.destroy_wholememory_tensor, x)
        x.get_local_tensor()[0].copy_(values)
        return x

    def _communicator(self) -> Any:
        """An embedding's memory is freed with its communicator, not by ``destroy_embedding``."""
        comm = self._wg.create_group_communicator()
        self._stack.callback(self._wg.destroy_communicator, comm)
        return comm

    def _embedding(
        self, comm: Any, layout: str, location: str, shape: list[int], **options: Any
    ) -> Any:
        x = self._wg.create_embedding(comm, layout, location, torch.float32, shape, **options)
        _fill(x.get_embedding_tensor(), location)
        return x


def _fill(tensor: Any, location: str) -> None:
    work.fill(*tensor.get_local_tensor(host_view=location == "cpu"))


def _layers(sample: Any) -> Layers:
    nodes, edges, _, _ = sample
    # PyG's layers take int64.
    return Layers(nodes[0], [each.long() for each in edges], [len(each) for each in nodes[1:]])


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # WholeGraph and NCCL log to the standard output
    signal.alarm(_PATIENCE_SECONDS)
    wg = start()
    while True:
        signal.alarm(0)
        print(file=answers)
        request = sys.stdin.readline()
        signal.alarm(_PATIENCE_SECONDS)
        if not request:
            break
        job, options = json.loads(request)
        with ExitStack() as stack:
            for measurement in getattr(Jobs(wg, stack), job)(**options):
                print(json.dumps(measurement), file=answers)
        torch.cuda.empty_cache()
    wg.finalize()


if __name__ == "__main__":
    main()
