"""The columns of a join, by name, and the types in which its keys are compared."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from spanmem.query.physical.join.hash_join import LEFT, RIGHT
from spanmem.table import types
from spanmem.table.schemas import find_column

JOIN_TYPES = ("inner", "left", "right", "full", "semi", "anti")
SIDES = ("left", "right")


@dataclass(frozen=True)
class JoinOutputColumn:
    """A column of the result. ``sources`` has its name on each side, or None."""

    name: str
    sources: tuple[str | None, str | None]

    @property
    def is_shared(self) -> bool:
        return None not in self.sources


@dataclass(frozen=True)
class JoinSpec:
    """A join as the user asked for it, by column names. ``keys`` has the keys of each side."""

    how: str
    nulls_equal: bool
    keys: tuple[tuple[str, ...], ...]
    outputs: tuple[JoinOutputColumn, ...]

    @classmethod
    def of(
        cls,
        sides: Sequence[pa.Schema],
        keys: Sequence[Sequence[str]],
        shared: bool,
        how: str,
        suffix: str,
        nulls_equal: bool,
    ) -> "JoinSpec":
        """Lay out the result's columns.

        With ``shared``, both sides name the keys alike, and they appear once.
        """
        once = keys[LEFT] if shared else ()
        outputs: list[JoinOutputColumn] = []
        for name in sides[LEFT].names:
            from_right = name in once and how in ("right", "full")
            from_left = not (name in once and how == "right")
            sources = name if from_left else None, name if from_right else None
            outputs.append(JoinOutputColumn(name, sources))
        for name in sides[RIGHT].names if how not in ("semi", "anti") else ():
            if name not in once:
                output_name = name + suffix if name in sides[LEFT].names else name
                outputs.append(JoinOutputColumn(output_name, (None, name)))
        return cls(how, nulls_equal, tuple(map(tuple, keys)), tuple(outputs))


def key_type(sides: Sequence[pa.Schema], names: Sequence[str]) -> pa.DataType | None:
    """Return the type that a pair of keys is cast to, or None if their types are the same."""
    a, b = (
        schema[find_column(schema, name, f"the {side} dataset")].type
        for schema, name, side in zip(sides, names, SIDES, strict=True)
    )
    flat = types.is_flat(a) and types.is_flat(b)
    both = flat and types.common(types.plain(a), types.plain(b))
    if not both:
        raise TypeError(
            f"cannot join {names[LEFT]!r} ({a}) with {names[RIGHT]!r} ({b}); "
            + ("cast one to the other's type" if flat else "keys must have flat types")
        )
    return None if a == b else types.unsized(both)
