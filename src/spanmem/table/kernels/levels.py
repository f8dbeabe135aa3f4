"""Groups a layout's column buffers by level, for the kernels that move whole rows."""

from dataclasses import dataclass

from spanmem.table.layout import Ints, PhysicalLayout


@dataclass(frozen=True)
class LevelPlan:
    """A LevelPlan lists the column buffers of a level whose items are moved one by one.

    An innermost level, such as the bytes of text, needs no plan of its own. Its column buffers are
    *leaves*, which move in runs, a whole list at a time.
    """

    number: int
    parent: int
    """The column buffer of offsets that points into this level; -1 for level 0."""
    values: list[int]
    """The column buffers of masks and values."""
    lists: list[int]
    """The column buffers of offsets."""
    leaves: dict[int, list[int]]
    """For each of ``lists``, the leaves under it. There are none if its child level has a plan."""


def levels_of(layout: PhysicalLayout, widths: Ints) -> list[LevelPlan]:
    """Plan the levels of a batch with these widths. Parents come before their children."""
    values: list[list[int]] = [[] for _ in range(layout.level_count)]
    lists: list[list[int]] = [[] for _ in range(layout.level_count)]
    parents = {0: -1}
    child_levels = layout.child_levels.tolist()
    levels_and_widths = zip(layout.levels.tolist(), widths.tolist(), strict=True)
    for index, (level, width) in enumerate(levels_and_widths):
        if child_levels[index]:
            lists[level].append(index)
            parents[child_levels[index]] = index
        elif width:
            values[level].append(index)

    plans = []
    for level in range(layout.level_count):
        if level > 0 and not lists[level]:
            continue
        leaves = {}
        for offsets in lists[level]:
            child = child_levels[offsets]
            leaves[offsets] = [] if lists[child] else values[child]
        plan = LevelPlan(
            number=level,
            parent=parents[level],
            values=values[level],
            lists=lists[level],
            leaves=leaves,
        )
        plans.append(plan)
    return plans
