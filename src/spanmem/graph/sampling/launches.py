"""Runs the kernels, or their twins."""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from spanmem.graph.sampling.structs import (
    MOST_BLOCKS,
    MOST_ITEMS,
    THREADS,
    Drawn,
    Hop,
    Nodes,
    Scratch,
)
from spanmem.store.step import Step

SOURCE = Path(__file__).with_name("kernels.cu")
_DENSE_WASTE, _MOST_LEADERS = 8, 32


class Launch(NamedTuple):
    name: str
    blocks: int
    arguments: tuple[Any, ...]

    @property
    def words(self) -> list[int | tuple[int, ...]]:
        return [_flat(each) if isinstance(each, tuple) else each for each in self.arguments]

    def run(self, step: Step) -> None:
        if step.gpu is None:
            getattr(twins(), self.name)(*self.arguments)
        else:
            step.gpu.launch(SOURCE, self.name, (self.blocks, 1), THREADS, self.words, step.stream)


@cache
def twins() -> Any:
    return import_module(f"{__package__}.cpu")


def _flat(struct: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(w for each in struct for w in (_flat(each) if isinstance(each, tuple) else [each]))


def blocks_for(items: int, each: int = THREADS) -> int:
    return max(min(-(-items // each), MOST_BLOCKS), 1)


def for_each(name: str, count: int, *arguments: Any) -> Launch:
    """A thread an item."""
    return Launch(name, -(-count // THREADS), (count, *arguments))


def drawing(hop: Hop, targets: int) -> list[Launch]:
    """Measure, then draw, for at most so many targets."""
    names = "measure", "draw"
    if hop.scans:
        few = 0 < hop.rule.fanout <= _MOST_LEADERS and not hop.rule.replace
        variant = "timed" if hop.edges.times.rows.stride else "weighted"
        if hop.excluded:
            variant = "excluding"
        names = f"measure_{variant}", f"draw_few_{variant}" if few else "draw_scanned"
    return [Launch(name, blocks_for(targets, 8), (hop,)) for name in names]


def numbering(step: Step, nodes: Nodes, drawn: Drawn, scratch: Scratch) -> list[Launch]:
    """A CPU has done this along the way."""
    names, blocks = ("tally", "number") if step.gpu else (), blocks_for(drawn.capacity, 4 * THREADS)
    return [Launch(name, blocks, (nodes, drawn, scratch)) for name in names]


def table_slots(most: int, span: int, disjoint: bool) -> tuple[int, bool]:
    """For a table of up to ``most`` nodes, and whether it needs keys. Either way it is cleared in
    a time that follows the sample's size.
    """
    if not disjoint and span <= min(_DENSE_WASTE * most, MOST_ITEMS):
        return max(span, 1), False
    return 2 * most + 1, True


def check_size(count: int) -> None:
    if count > MOST_ITEMS:
        raise ValueError(
            f"this sample would have {count:,} edges or nodes, and may have {MOST_ITEMS:,}; use "
            "fewer seeds or smaller fanouts"
        )
