"""The inputs of the local operators, and digests of their results, for both sides.

All arrays are CuPy's, and are the same in every process.
"""

from typing import Any

from benchmarks import inputs

ROWS = 100_000_000
_MATCHING = 0.9
_VALUE_STEPS = 1 << 20  # few enough that every sum is exact, in any order


def _random(count: int, sequence: int) -> Any:
    """Return distinct numbers that are spread over all of int64."""
    import cupy

    return inputs.fill_random(cupy.empty(count, "int64"), sequence << 40)


def _drawn(keys: Any) -> Any:
    return keys[_random(ROWS, 1) % len(keys)]


def join_keys(stored_rows: int) -> tuple[Any, Any]:
    """Return the unique keys of the build side, and those of the probe side."""
    keys = _random(int(stored_rows / _MATCHING), 0)
    return keys[:stored_rows], _drawn(keys)


def keys_and_values(groups: int) -> tuple[Any, Any]:
    return _drawn(_random(groups, 0)), _random(ROWS, 2) % _VALUE_STEPS / _VALUE_STEPS


def sort_keys() -> Any:
    return _random(ROWS, 0)


def _digest(first: Any, second: Any) -> list[int]:
    """Return the number of some pairs of integers, and a hash that their order does not change."""
    hashes = inputs.mixed(inputs.mixed(first.astype("int64")) + second)
    return [len(first), int(hashes.sum())]


def join_answer(probe_rows: Any, stored_rows: Any) -> list[int]:
    return _digest(probe_rows, stored_rows)


def group_by_answer(keys: Any, sums: Any) -> list[int]:
    return _digest(keys, sums.view("int64"))


def sort_answer(order: Any) -> list[int]:
    import cupy

    return _digest(cupy.arange(len(order)), order)
