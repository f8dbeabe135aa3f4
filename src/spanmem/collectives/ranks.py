"""Tells whether two contexts' objects can be used in one collective call."""

from spanmem.context import Context


def same_ranks(first: Context, second: Context) -> bool:
    return first._group is second._group and [*first._team.members] == [*second._team.members]
