"""The words that WholeGraph's arguments are chosen from."""

from collections.abc import Collection
from typing import Any

from spanmem.store.placement.sharded import LAYOUTS


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} cannot be {value!r}; choose from {', '.join(choices)}")
    return value


def check_place(memory_type: Any, memory_location: Any) -> None:
    one_of("the memory type", memory_type, LAYOUTS)
    one_of("the memory location", memory_location, ("cuda", "cpu"))
