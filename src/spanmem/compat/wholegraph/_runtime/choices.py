"""Checks WholeGraph's arguments that must be one of a few words."""

from collections.abc import Collection
from typing import Any

from spanmem.store.placement.sharded import LAYOUTS


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Return ``value`` if it is among the choices. ``name`` describes it in the error."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} cannot be {value!r}; choose from {', '.join(choices)}")
    return value


def check_memory(memory_type: Any, memory_location: Any) -> None:
    one_of("the memory type", memory_type, LAYOUTS)
    one_of("the memory location", memory_location, ("cuda", "cpu"))
