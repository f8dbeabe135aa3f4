"""Decides whether files with different columns are parts of one table.

In both checks, ``read`` has the columns that are read, or is None for all. The ``settled`` columns
may be absent from any file, as when the user has named them in ``schema``.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

ColumnSets = Mapping[frozenset[str], str]
"""Each distinct set of column names, with the label of the first file that has it."""

_MAX_NAMES_SHOWN = 8


def check_some_file_has_all(
    sets: ColumnSets, read: Collection[str] | None, settled: Collection[str]
) -> None:
    """Raise unless one file has every column that is read and not settled."""
    needed = _needed(sets, read, settled)
    if not needed or any(needed <= names for names in sets):
        return
    fullest = max(sets, key=lambda names: len(names & needed))
    lacked = min(needed - fullest)
    other = next(names for names in sets if lacked in names)
    extra = min((fullest & needed) - other)
    in_doubt = needed - frozenset.intersection(*sets)
    raise ValueError(
        f"the schemas disagree: column {extra!r} is in {sets[fullest]}, and {lacked!r} in "
        f"{sets[other]}, but no file has all the columns, so they may be different tables. "
        f"If they are one, name {_listed(in_doubt)} in schema=, and each is null where it is absent"
    )


def check_same_case(
    sets: ColumnSets, read: Collection[str] | None, settled: Collection[str]
) -> None:
    """Raise if a file lacks a column that is read, but has its name in another case."""
    spellings = defaultdict[str, list[str]](list)
    for name in sorted(_needed(sets, read, settled)):
        spellings[name.casefold()].append(name)
    for names, label in sets.items():
        for twin in sorted(names):
            for name in spellings.get(twin.casefold(), ()):
                if name in names or any({name, twin} <= other for other in sets):
                    continue
                holder = next(sets[other] for other in sets if name in other)
                raise ValueError(
                    f"the schemas disagree: column {name!r} is in {holder}, but {label} has "
                    f"{twin!r}; rename one, or name both in schema= to read them as two columns"
                )


def _needed(
    sets: ColumnSets, read: Collection[str] | None, settled: Collection[str]
) -> frozenset[str]:
    stored = frozenset[str]().union(*sets)
    return (stored if read is None else stored.intersection(read)).difference(settled)


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, sorted(names)[:_MAX_NAMES_SHOWN]))
    others = len(names) - _MAX_NAMES_SHOWN
    return f"{shown} and {others:,} more" if others > 0 else shown
