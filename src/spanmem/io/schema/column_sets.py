"""Decides whether files with different columns are parts of one table.

In both checks, ``read`` has the columns that are read, or is None for all. The ``optional`` columns
may be absent from any file, as when the user has named them in ``schema``.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

ColumnSets = Mapping[frozenset[str], str]
"""A mapping with each distinct set of column names, and the label of the first file that has it."""

_MAX_NAMES_SHOWN = 8


def check_some_file_has_all(
    sets: ColumnSets, read: Collection[str] | None, optional: Collection[str]
) -> None:
    """Raise unless one file has every column that is read and not optional."""
    needed = _needed(sets, read, optional)
    if not needed or any(needed <= names for names in sets):
        return
    fullest = max(sets, key=lambda names: len(names & needed))
    lacked = min(needed - fullest)
    other = next(names for names in sets if lacked in names)
    extra = min((fullest & needed) - other)
    partly_absent = needed - frozenset.intersection(*sets)
    raise ValueError(
        f"the schemas disagree: column {extra!r} is in {sets[fullest]}, and {lacked!r} in "
        f"{sets[other]}, but no file has all the columns, so they may be different tables. "
        f"If they are one, name {_listed(partly_absent)} in schema=, and each is null where it is "
        "absent"
    )


def check_same_case(
    sets: ColumnSets, read: Collection[str] | None, optional: Collection[str]
) -> None:
    """Raise if a file lacks a column that is read, but has its name in another case."""
    spellings = defaultdict[str, list[str]](list)
    for name in sorted(_needed(sets, read, optional)):
        spellings[name.casefold()].append(name)
    for names, label in sets.items():
        for variant in sorted(names):
            for name in spellings.get(variant.casefold(), ()):
                if name in names or any({name, variant} <= other for other in sets):
                    continue
                holder = next(sets[other] for other in sets if name in other)
                raise ValueError(
                    f"the schemas disagree: column {name!r} is in {holder}, but {label} has "
                    f"{variant!r}; rename one, or name both in schema= to read them as two columns"
                )


def _needed(
    sets: ColumnSets, read: Collection[str] | None, optional: Collection[str]
) -> frozenset[str]:
    """Return the stored columns that are read and not optional."""
    stored = frozenset[str]().union(*sets)
    return (stored if read is None else stored.intersection(read)).difference(optional)


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, sorted(names)[:_MAX_NAMES_SHOWN]))
    others = len(names) - _MAX_NAMES_SHOWN
    return f"{shown} and {others:,} more" if others > 0 else shown
