"""Tells whether two contexts' objects can be used in one collective call."""

from spanmem.context import Context


def same_ranks(first: Context, second: Context) -> bool:
    return first.comm_runtime is second.comm_runtime and [*first.process_group.members] == [
        *second.process_group.members
    ]
