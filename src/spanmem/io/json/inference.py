"""Finds the type that holds the values at each path of JSON Lines."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from spanmem.device.kernels.intrinsics import kernel
from spanmem.io.json.key_paths import JsonBlock, KeyPath, KeyPathFinder, KeySelection, format_path
from spanmem.io.json.tokenizer import Int32s
from spanmem.io.text import value_kinds as kind
from spanmem.io.text.dialect import TextParseError

_MAX_PATHS = 100_000
_KIND_NAMES = {
    kind.WORD: "strings",
    kind.BOOLEAN: "booleans",
    kind.NUMBER: "numbers",
    kind.OBJECT: "objects",
    kind.ARRAY: "arrays",
}


@dataclass
class JsonObservations:
    """A summary of the lines seen so far.

    ``kinds`` has each path's kinds of value, with 0 for a top-level key whose type is not needed.
    The last file is called ``label``. It has the top-level keys ``seen``, of which ``filled`` have
    a value in every line. The ``earlier_`` fields keep the same of the files before it.
    """

    label: str
    seen: set[str]
    filled: set[str]
    kinds: dict[KeyPath, int] = field(default_factory=dict)
    earlier_key_sets: dict[frozenset[str], str] = field(default_factory=dict)
    earlier_filled: set[str] = field(default_factory=set)

    @property
    def key_sets(self) -> dict[frozenset[str], str]:
        """Each distinct set of keys, with the label of the first file that has it."""
        return {frozenset(self.seen): self.label} | self.earlier_key_sets

    @property
    def required(self) -> set[str]:
        """The keys that have a value in every line of some file."""
        return self.filled | self.earlier_filled

    def add(self, later: "JsonObservations") -> None:
        """Add the observations of later lines, which all lie in one file.

        Raises `JsonTypeConflict`, or a `TextParseError` if there are too many keys, and then
        changes nothing.
        """
        known = self.kinds
        changed = {}
        for path, kinds in later.kinds.items():
            if path not in known or kinds & ~known[path]:
                changed[path] = kinds | known.get(path, 0)
        for path, kinds in changed.items():
            if _describe_conflict(kinds):
                raise JsonTypeConflict(path, known.get(path, 0), kinds)
        if len(known) + sum(path not in known for path in changed) > _MAX_PATHS:
            raise TextParseError(0, _describe_too_many_keys([*known, *changed]))
        known |= changed
        if later.label == self.label:
            self.seen |= later.seen
            self.filled &= later.filled
            return
        self.earlier_key_sets.setdefault(frozenset(self.seen), self.label)
        self.earlier_filled |= self.filled
        self.label = later.label
        self.seen = later.seen
        self.filled = later.filled

    def fields(self) -> list[pa.Field]:
        """Return a field for each top-level key."""
        children = defaultdict[KeyPath, list[KeyPath]](list)
        for path in self.kinds:
            children[path[:-1]].append(path)

        def fields_in(path: KeyPath) -> list[pa.Field]:
            return [pa.field(child[-1], type_at(child)) for child in children[path]]

        def type_at(path: KeyPath) -> pa.DataType:
            kinds = self.kinds.get(path, 0)
            if kinds == kind.OBJECT:
                return pa.struct(fields_in(path))
            if kinds == kind.ARRAY:
                return pa.list_(type_at((*path, None)))
            if kinds & kind.NUMBER:
                return kind.number_type(kinds)
            return {0: pa.null(), kind.WORD: pa.string(), kind.BOOLEAN: pa.bool_()}[kinds]

        return fields_in(())


class JsonTypeConflict(Exception):
    """No type holds the values at ``path``, whose kinds were ``known`` and are now ``kinds``."""

    def __init__(self, path: KeyPath, known: int, kinds: int) -> None:
        super().__init__(f"column {format_path(path)!r} {_describe_conflict(kinds)}")
        self.path = path
        self.known = known


def observe(
    block: JsonBlock, label: str, wanted: KeySelection, observations: JsonObservations | None
) -> tuple[int, JsonObservations]:
    """Return a block's rows, and ``observations`` with the block's added.

    The block is of the file called ``label``, and types are found for the ``wanted`` columns.
    """
    finder = KeyPathFinder(wanted)
    indices = finder.find(block)
    paths = finder.paths
    all_kinds, counts = _totals_by_path(indices, block.kinds, len(paths))
    rows = int(counts[0])
    found = JsonObservations(label, seen=set(), filled=set())
    for path, kinds, count in zip(
        paths[1:], all_kinds[1:].tolist(), counts[1:].tolist(), strict=True
    ):
        found.kinds[path] = kinds
        name = path[-1]
        if len(path) > 1 or name is None:
            continue
        found.seen.add(name)
        if count == rows:
            found.filled.add(name)
        if name not in wanted:
            found.kinds[path] = 0
    observations = observations or JsonObservations(label, found.seen, found.filled)
    try:
        observations.add(found)
    except JsonTypeConflict as conflict:
        raise _locate_conflict(conflict, block, indices == paths.index(conflict.path)) from None
    return rows, observations


def _locate_conflict(
    conflict: JsonTypeConflict, block: JsonBlock, is_at_path: npt.NDArray[np.bool_]
) -> TextParseError:
    """Return an error at the first token that brings a conflict about."""
    so_far = np.bitwise_or.accumulate(block.kinds * is_at_path) | conflict.known
    kinds = next(kinds for kinds in np.unique(so_far).tolist() if _describe_conflict(kinds))
    token = int(np.argmax(so_far == kinds))
    return block.error_at(token, str(JsonTypeConflict(conflict.path, conflict.known, kinds)))


@kernel
def _totals_by_path(indices: Int32s, kinds: Int32s, paths: int) -> tuple[Int32s, Int32s]:
    """Return the kinds of each path's tokens, and how many of them are not null."""
    all_kinds = np.zeros(paths, np.int32)
    counts = np.zeros(paths, np.int32)
    for token in range(len(indices)):
        if indices[token] >= 0:
            all_kinds[indices[token]] |= kinds[token]
            counts[indices[token]] += kinds[token] != 0
    return all_kinds, counts


def _describe_conflict(kinds: int) -> str | None:
    """Return why no type holds values of these kinds, or None if one does."""
    present = [name for bits, name in _KIND_NAMES.items() if kinds & bits]
    if len(present) > 1:
        remedy = "give it a type in schema=, where a string holds any plain value"
        if kinds & (kind.OBJECT | kind.ARRAY):
            remedy = "leave it out with columns="
        return (
            f"has another type from here on, with both {present[0]} and {present[1]}; mend it, "
            f"or {remedy}"
        )
    if not kinds & kind.NUMBER or kind.number_type(kinds):
        return None
    if kinds & kind.OUT_OF_RANGE:
        cause = "a number that is too long, too large or too small for a float64 or a decimal128"
    else:
        other = "fractions" if kinds & kind.FRACTION else "NaN, Infinity or -0"
        cause = f"both {other} and whole numbers beyond 2^53, which a float64 may round"
    return f"has {cause}; give it a type in schema=, such as a decimal or string"


def _describe_too_many_keys(paths: list[KeyPath]) -> str:
    keys_by_parent = Counter(path[:-1] for path in paths)
    parent, _ = keys_by_parent.most_common(1)[0]
    where = f"column {format_path(parent)!r}" if parent else "the rows themselves"
    return (
        f"soon after here there are over {_MAX_PATHS:,} different keys, most in {where}, and each "
        "would become a field; choose what to read with columns=, or give its type in schema="
    )
