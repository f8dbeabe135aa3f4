"""The optimiser rules that both expressions share: projection pushdown, and group alignment."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from spanmem.dask._expressions.dask_internals import (
    GROUP_TRANSFORMS,
    Expr,
    Index,
    OpAlignPartitions,
    Projection,
    Reduction,
    consumers_of,
    meta_of,
    name_of,
)


class HashPartitionedExpr(Expr):
    """An expression whose rows are partitioned by spanmem's hash of some keys.

    One rule is for ``frame.x / frame.groupby(key).x.transform(...)``. Without known divisions, Dask
    does such arithmetic partition by partition, although the transform has shuffled the rows. So we
    tell Dask that the groups are together already (``claims_groups``), and refuse if they are not.
    We do not tell it otherwise, since Dask carries the claim through a broadcast join, after which
    it is false.
    """

    _defaults = {"claims_groups": False}  # noqa: RUF012

    def _group_keys(self) -> list[tuple[Hashable, ...]]:
        """Return the sets of columns whose equal values share a partition."""
        raise NotImplementedError

    def _projected_operands(self, wanted: list[Hashable]) -> dict[str, Any]:
        """Return the inputs, with only the columns that the ``wanted`` ones need."""
        raise NotImplementedError

    @functools.cached_property
    def unique_partition_mapping_columns_from_shuffle(self) -> set[tuple[Hashable, ...]]:
        if not self.claims_groups or self.npartitions == 1:
            return set()
        # Group-bys read each tuple as a set. Joins need an equal tuple, which a repeat rules out.
        return {(*names, names[0]) for names in self._group_keys()}

    def _simplify_up(self, parent: Any, dependents: Any) -> Any:
        if _feeds_misaligned_arithmetic(self, dependents):
            if self.claims_groups:
                raise ValueError(
                    "Dask would combine the result of a groupby's transform with other rows than "
                    "it belongs to; first bring each group together with spanmem.dask.shuffle"
                )
            return parent.substitute(self, self.substitute_parameters({"claims_groups": True}))
        wanted = _used_columns(self, parent, dependents)
        if wanted is None:
            return None
        return parent.substitute(self, self.substitute_parameters(self._projected_operands(wanted)))


def project(frame: Any, is_needed: Callable[[Hashable], bool]) -> Any:
    """Return the frame with only the needed columns, or itself if that is no gain or not safe."""
    names = meta_of(frame).columns
    kept = [name for name in names if is_needed(name)]
    # Selecting a name that several columns share would multiply them.
    if len(kept) < len(names) and names.is_unique and names.nlevels == 1:
        return frame[kept]
    return frame


def _used_columns(expression: Any, parent: Any, dependents: Any) -> list[Hashable] | None:
    """Return the columns that the graph selects from an expression, or None if it may use all.

    Dask's own rule takes any consumer to use only the columns that it gives. One that renames
    columns would then keep the whole expression, and the others would compute a narrower copy.
    """
    used = []
    for consumer in [parent, *consumers_of(expression, dependents)]:
        if isinstance(consumer, Projection):
            used += consumer.columns
        elif not isinstance(consumer, Index):
            return None
    return used


def _feeds_misaligned_arithmetic(expression: Any, dependents: Any) -> bool:
    """Tell whether an operator combines these rows with a transform that has shuffled them."""
    if expression.npartitions == 1:
        return False
    derived = _derived([expression], dependents)
    transforms = [node for node in derived.values() if isinstance(node, GROUP_TRANSFORMS)]
    shuffled = _derived([node for node in transforms if node.need_to_shuffle], dependents)
    for node in shuffled.values():
        if isinstance(node, OpAlignPartitions):
            operands = [name_of(operand) for operand in node.args]
            if any(name in derived and name not in shuffled for name in operands):
                return True
    return False


def _derived(sources: list[Any], dependents: Any) -> dict[str, Any]:
    """Return the sources and the expressions that are made from them, by name.

    The search stops at a reduction, and at another of spanmem's expressions.
    """
    found = {name_of(source): source for source in sources}
    waiting = list(sources)
    while waiting:
        for node in consumers_of(waiting.pop(), dependents):
            if name_of(node) in found or isinstance(node, Reduction | HashPartitionedExpr):
                continue
            found[name_of(node)] = node
            waiting.append(node)
    return found
