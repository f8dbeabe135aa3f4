"""Tells whether two contexts' objects can be used in one collective call."""

from spanmem.context import Context


def same_ranks(first: Context, second: Context) -> bool:
    """Return whether two contexts have the same ranks of the same job, in the same order."""
    if first.comm_runtime is not second.comm_runtime:
        return False
    return list(first.process_group.members) == list(second.process_group.members)
