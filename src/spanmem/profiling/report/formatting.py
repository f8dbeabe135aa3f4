"""Formats times, shares, counts and lists for the text of a report."""


def duration(seconds: float) -> str:
    """Return a time with about three digits, in the unit that suits it."""
    if seconds >= 6000:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 300:
        return f"{seconds / 60:.3g} min"
    if seconds >= 0.9995 or not seconds:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.0f} µs"


def percent(part: float, whole: float) -> str:
    """Return a share as a whole percentage, which is never 0% for a share that is not zero."""
    share = part / whole if whole else 0
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 rank" or "2 ranks"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(names: list[str], limit: int = 3) -> str:
    """Return names as "a, b and c". Those beyond ``limit`` are only counted."""
    if len(names) > limit:
        return f"{', '.join(names[:limit])} and {len(names) - limit:,} more"
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"
