"""Expresses a join's probe as a step of a generated pipeline."""

from collections.abc import Callable, Sequence

from spanmem.query.codegen.expressions import c_type, has_cuda_form
from spanmem.query.codegen.pipeline import Interpreter, PairColumn, PairPredicate, ProbeStep
from spanmem.query.logical.join import LEFT, RIGHT
from spanmem.query.physical.join.binding import BoundJoin, Positions
from spanmem.table.flat_column import FlatColumn
from spanmem.table.kernels.key_index import KeyIndex
from spanmem.table.record_batch import RecordBatch


def can_generate(join: BoundJoin, build_side: int) -> bool:
    """Say whether a generated kernel can probe this build side, given an index."""
    if join.residual and not has_cuda_form(join.residual.predicate):
        return False
    if not join.spec.keeps_unmatched(1 - build_side):
        return True
    built = [index for is_built, index in as_pair_columns(join.outputs, build_side) if is_built]
    return all(c_type(join.types[build_side][index]) for index in built)


def as_pair_columns(columns: Sequence[Positions], build_side: int) -> list[PairColumn]:
    """Take each column from the probe side if that has it."""
    found = []
    for positions in columns:
        is_built = positions[1 - build_side] is None
        position = positions[build_side if is_built else 1 - build_side]
        assert position is not None
        found.append((is_built, position))
    return found


def probe_step(
    join: BoundJoin,
    build_side: int,
    build: RecordBatch,
    index: KeyIndex,
    interpret: Interpreter,
    mark: Callable[[FlatColumn], None],
) -> ProbeStep:
    spec, residual = join.spec, None
    if bound := join.residual:
        columns = as_pair_columns(bound.columns, build_side)
        residual = PairPredicate(bound.predicate, bound.schema, columns)
    only_marks = not spec.makes_pairs and build_side == LEFT
    return ProbeStep(
        interpret=interpret,
        build=build,
        index=index,
        keys=join.keys[1 - build_side],
        nulls_equal=spec.nulls_equal,
        residual=residual,
        outputs=[] if only_marks else as_pair_columns(join.outputs, build_side),
        gives_pairs=spec.makes_pairs,
        gives_matched=spec.how == "semi" and build_side == RIGHT,
        gives_unmatched=spec.keeps_unmatched(1 - build_side),
        on_marks=mark if spec.must_know_matches(build_side) else None,
    )
