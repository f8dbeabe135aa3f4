"""Finds the type that holds the values at each path of JSON Lines."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from spanmem.device.kernels.intrinsics import kernel
from spanmem.io.json.key_paths import JsonBlock, KeyPathFinder, KeySelection, Path, show
from spanmem.io.json.tokenizer import Int32s
from spanmem.io.text import value_kinds as k
from spanmem.io.text.text_file import TextParseError

_MAX_PATHS = 100_000
_NAMES = {
    k.WORD: "strings",
    k.BOOLEAN: "booleans",
    k.NUMBER: "numbers",
    k.OBJECT: "objects",
    k.ARRAY: "arrays",
}


@dataclass
class JsonObservations:
    """What the lines seen so far are like.

    ``kinds`` has each path, with 0 for a top-level key whose type is not needed. The last file is
    called ``label``. It has the top-level keys ``seen``, of which ``filled`` have a value in every
    line. The same is kept of the files before it.
    """

    label: str
    seen: set[str]
    filled: set[str]
    kinds: dict[Path, int] = field(default_factory=dict)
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
        """Add the findings of later lines of one file.

        Raises `JsonTypeConflict`, or a `TextParseError` if there are too many keys, and then changes nothing.
        """
        known = self.kinds
        changed = {
            path: kinds | known.get(path, 0)
            for path, kinds in later.kinds.items()
            if path not in known or kinds & ~known[path]
        }
        for path, kinds in changed.items():
            if _conflict(kinds):
                raise JsonTypeConflict(path, known.get(path, 0), kinds)
        if len(known) + sum(path not in known for path in changed) > _MAX_PATHS:
            raise TextParseError(0, _describe_excess([*known, *changed]))
        known |= changed
        if later.label == self.label:
            self.seen |= later.seen
            self.filled &= later.filled
            return
        self.earlier_key_sets.setdefault(frozenset(self.seen), self.label)
        self.earlier_filled |= self.filled
        self.label, self.seen, self.filled = later.label, later.seen, later.filled

    def fields(self) -> list[pa.Field]:
        """Return a field for each top-level key."""
        children = defaultdict[Path, list[Path]](list)
        for path in self.kinds:
            children[path[:-1]].append(path)

        def fields_in(path: Path) -> list[pa.Field]:
            return [pa.field(child[-1], type_at(child)) for child in children[path]]

        def type_at(path: Path) -> pa.DataType:
            kinds = self.kinds.get(path, 0)
            if kinds == k.OBJECT:
                return pa.struct(fields_in(path))
            if kinds == k.ARRAY:
                return pa.list_(type_at((*path, None)))
            if kinds & k.NUMBER:
                return k.number_type(kinds)
            return {0: pa.null(), k.WORD: pa.string(), k.BOOLEAN: pa.bool_()}[kinds]

        return fields_in(())


class JsonTypeConflict(Exception):
    """No type holds the values at ``path``, whose kinds were ``known`` and are now ``kinds``."""

    def __init__(self, path: Path, known: int, kinds: int) -> None:
        super().__init__(f"column {show(path)!r} {_conflict(kinds)}")
        self.path, self.known = path, known


def examine(
    tokens: JsonBlock, label: str, wanted: KeySelection, findings: JsonObservations | None
) -> tuple[int, JsonObservations]:
    """Return a block's rows, and ``findings`` with the block's added.

    The block is of the file called ``label``, and types are found for the ``wanted`` columns.
    """
    finder = KeyPathFinder(wanted)
    indices = finder.find(tokens)
    paths = finder.paths
    all_kinds, counts = _totals(indices, tokens.kinds, len(paths))
    rows = int(counts[0])
    found = JsonObservations(label, set(), set())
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
    findings = findings or JsonObservations(label, found.seen, found.filled)
    try:
        findings.add(found)
    except JsonTypeConflict as conflict:
        raise _locate(conflict, tokens, indices == paths.index(conflict.path)) from None
    return rows, findings


def _locate(
    conflict: JsonTypeConflict, tokens: JsonBlock, is_at_path: npt.NDArray[np.bool_]
) -> TextParseError:
    """Return the fault at the first token that brings a conflict about."""
    so_far = np.bitwise_or.accumulate(tokens.kinds * is_at_path) | conflict.known
    kinds = next(kinds for kinds in np.unique(so_far).tolist() if _conflict(kinds))
    token = int(np.argmax(so_far == kinds))
    return tokens.fault(token, str(JsonTypeConflict(conflict.path, conflict.known, kinds)))


@kernel
def _totals(indices: Int32s, kinds: Int32s, paths: int) -> tuple[Int32s, Int32s]:
    """Return the kinds of each path's tokens, and how many of them are not null."""
    all_kinds = np.zeros(paths, np.int32)
    counts = np.zeros(paths, np.int32)
    for token in range(len(indices)):
        if indices[token] >= 0:
            all_kinds[indices[token]] |= kinds[token]
            counts[indices[token]] += kinds[token] != 0
    return all_kinds, counts


def _conflict(kinds: int) -> str | None:
    """Say why no type holds values of these kinds, if none does."""
    present = [name for kind, name in _NAMES.items() if kinds & kind]
    if len(present) > 1:
        remedy = "give it a type in schema=, where a string holds any plain value"
        if kinds & (k.OBJECT | k.ARRAY):
            remedy = "leave it out with columns="
        return (
            f"has another type from here on, with both {present[0]} and {present[1]}; mend it, "
            f"or {remedy}"
        )
    if not kinds & k.NUMBER or k.number_type(kinds):
        return None
    if kinds & k.OUT_OF_RANGE:
        cause = "a number that is too long, too large or too small for a float64 or a decimal128"
    else:
        other = "fractions" if kinds & k.FRACTION else "NaN, Infinity or -0"
        cause = f"both {other} and whole numbers beyond 2^53, which a float64 may round"
    return f"has {cause}; give it a type in schema=, such as a decimal or string"


def _describe_excess(paths: list[Path]) -> str:
    ((parent, _),) = Counter(path[:-1] for path in paths).most_common(1)
    where = f"column {show(parent)!r}" if parent else "the rows themselves"
    return (
        f"soon after here there are over {_MAX_PATHS:,} different keys, most in {where}, and each "
        "would become a field; choose what to read with columns=, or give its type in schema="
    )
