"""Finds the path of keys that leads to each token in a block of JSON Lines."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from spanmem.device.kernels.intrinsics import kernel
from spanmem.io.json.tokenizer import Int32s
from spanmem.io.text.dialect import TextBlock, TextParseError
from spanmem.io.text.value_kinds import OBJECT

KeyPath: TypeAlias = tuple[str | None, ...]
"""The keys that lead to a value, with None for an item of an array. A row's path is empty."""

_ITEM = -1
"""The key number of an array's item."""


@dataclass(frozen=True)
class JsonBlock(TextBlock):
    """A block of JSON Lines, in the arrays that `tokenize` fills.

    No more than ``max_cells`` values and nulls may be made of it at once.
    """

    texts: pa.StringArray
    keys: pa.StringArray
    kinds: Int32s
    parents: Int32s
    token_lines: Int32s
    max_cells: int

    def error_at(self, token: int, message: str) -> TextParseError:
        """Return an error that points at the line of one of the block's tokens."""
        return TextParseError(int(self.token_lines[token]), message)


@dataclass(frozen=True)
class KeySelection:
    """A set of top-level keys: those in ``names``, or with ``all_but`` every other one."""

    names: frozenset[str]
    all_but: bool = False

    def __contains__(self, name: str) -> bool:
        return (name in self.names) != self.all_but


class KeyPathFinder:
    """Finds the paths in blocks, within the top-level keys ``columns``.

    ``paths`` are the distinct ones of the last block, in order of appearance. The list is replaced
    only if they change, which in most files they never do.
    """

    def __init__(self, columns: KeySelection) -> None:
        self.paths: list[KeyPath] = [()]
        self._columns = columns
        self._keys = pa.array([], pa.string())
        self._is_selected = np.zeros(0, np.bool_)
        self._steps = np.zeros((0, 2), np.int32)

    def find(self, block: JsonBlock) -> Int32s:
        """Return the index of each token's path, or -1 within other top-level keys.

        Raises a `TextParseError` if an object has a key twice.
        """
        keys = block.keys.dictionary_encode()
        are_new = not keys.dictionary.equals(self._keys)
        if are_new:
            self._keys = keys.dictionary
            self._is_selected = np.array([name in self._columns for name in self._names()])
        indices, steps, repeated = _number_paths(
            block.parents, block.kinds, keys.indices.to_numpy(), self._is_selected
        )
        if are_new or not np.array_equal(steps, self._steps):
            self._steps = steps.copy()
            names = [*self._names(), None]  # None is at the index _ITEM.
            self.paths = [()]
            for above, key in zip(*steps.T.tolist(), strict=True):
                self.paths.append((*self.paths[above], names[key]))
        if repeated >= 0:
            name = format_path(self.paths[indices[repeated]])
            raise block.error_at(
                repeated, f"the key {name!r} is specified twice; remove one of them"
            )
        return indices

    def _names(self) -> list[str]:
        return list(self._keys.to_numpy(zero_copy_only=False))


def format_path(path: KeyPath) -> str:
    """Return a path as people write it, such as "order.items[].price"."""
    return "".join("[]" if key is None else f".{key}" for key in path)[1:]


@kernel
def _number_paths(
    parents: Int32s, kinds: Int32s, keys: Int32s, is_selected: npt.NDArray[np.bool_]
) -> tuple[Int32s, Int32s, int]:
    """Number the distinct paths in order of appearance. Path 0 is that of the rows themselves.

    Returns each token's path, the parent and the key of each path from 1 on, and the first token
    that repeats a key or -1. A token within a top-level key that is not selected has the path -1.
    """
    paths = np.empty(len(parents), np.int32)
    steps = np.empty((len(parents), 2), np.int32)
    last_parents = np.empty(len(parents), np.int32)
    numbers = {}
    count = 1
    for token in range(len(parents)):
        parent = parents[token]
        if parent < 0:
            paths[token] = 0
            continue
        above = paths[parent]
        # A path whose parent is path 0 is that of a top-level key.
        if above < 0 or (above > 0 and steps[above, 0] == 0 and not is_selected[steps[above, 1]]):
            paths[token] = -1
            continue
        key = keys[token] if kinds[parent] == OBJECT else _ITEM
        # Most lines have the same keys in the same order, which saves a look-up.
        path = paths[token - 1] + 1
        if not (0 < path < count and steps[path, 0] == above and steps[path, 1] == key):
            step = np.int64(above) << 32 | key + 1
            if step not in numbers:
                numbers[step] = count
                steps[count, 0], steps[count, 1] = above, key
                last_parents[count] = -1
                count += 1
            path = numbers[step]
        paths[token] = path
        if key != _ITEM and last_parents[path] == parent:
            return paths, steps[1:count], token
        last_parents[path] = parent
    return paths, steps[1:count], -1
