"""Renders the section on traffic: who sent how much to whom, and by which lane."""

from collections import Counter
from xml.etree.ElementTree import Element

from spanmem.config import format_size
from spanmem.profiling.report.analysis import TraceAnalysis
from spanmem.profiling.report.formatting import listed
from spanmem.profiling.report.markup import Child, table, tag

_MAX_GRID_LINES = 64
_MAX_RANKS_IN_TABLE = 8
_CELL = 10
_MARGIN = 34
_SMALL_VALUES_NOTE = "Small values travel in control messages, and are not counted."

_BytesByPair = Counter[tuple[int, int]]


def between_ranks(analysis: TraceAnalysis) -> list[Child]:
    """Return a sentence on the lanes, and a matrix of the bytes between ranks."""
    size = analysis.trace.size
    group_size = -(-size // _MAX_GRID_LINES)
    pairs = _BytesByPair()
    lanes = Counter[str]()
    for rank in analysis.ranks:
        for peer, lane, nbytes in rank.sent:
            pairs[rank.rank // group_size, peer // group_size] += nbytes
            lanes[lane] += nbytes
    if size == 1:
        return [tag("p", "There is one rank, so nothing was sent.")]
    if not lanes.total():
        return [tag("p", f"No payload was sent. {_SMALL_VALUES_NOTE}")]
    by_lane = listed([f"{format_size(n)} by “{lane}”" for lane, n in lanes.most_common()], 8)
    grouped = f", in groups of {group_size} ranks" if group_size > 1 else ""
    note = (
        f"A row is a sender and a column a receiver{grouped}. The strongest colour is "
        f"{format_size(max(pairs.values()))}. {_SMALL_VALUES_NOTE}"
    )
    if size <= _MAX_RANKS_IN_TABLE:
        matrix = _table_of_pairs(pairs, size)
    else:
        matrix = _heat_map(pairs, size, group_size)
    return [tag("p", f"The ranks sent {by_lane}."), matrix, tag("p.note", note)]


def _table_of_pairs(pairs: _BytesByPair, size: int) -> Element:
    """Return the matrix of a few ranks, as a table with figures."""
    largest = max(pairs.values())

    def cell(nbytes: int) -> Element:
        shade = f"--heat:{nbytes / largest:.2f}"
        return tag("td.heat", format_size(nbytes), style=shade) if nbytes else tag("td", "·")

    rows = (
        tag("tr", tag("td", f"from {source}"), *(cell(pairs[source, n]) for n in range(size)))
        for source in range(size)
    )
    return tag("div.matrix", table(["", *(f"to {n}" for n in range(size))], rows))


def _heat_map(pairs: _BytesByPair, size: int, group_size: int) -> Element:
    """Return the matrix of many ranks, as an SVG with a square for each pair of groups."""
    lines = -(-size // group_size)
    largest = max(pairs.values())
    side = _CELL * _MAX_GRID_LINES // lines if lines > 20 else 3 * _CELL

    def square(kind: str, line: int, column: int, across: int, *inside: Child) -> Element:
        x = _MARGIN + column * side
        y = _MARGIN + line * side
        return tag(kind, *inside, x=x, y=y, width=across * side, height=across * side)

    parts = [square("rect.ground", 0, 0, lines)]
    for (source, destination), nbytes in sorted(pairs.items()):
        title = tag(
            "title", f"{source * group_size} to {destination * group_size}: {format_size(nbytes)}"
        )
        cell = square("rect.heat", source, destination, 1, title)
        cell.set("opacity", f"{0.08 + 0.92 * nbytes / largest:.2f}")
        parts.append(cell)
    for line in range(0, lines, 1 if lines <= 20 else 4):
        middle = _MARGIN + (line + 0.5) * side
        name = str(line * group_size)
        parts.append(tag("text.middle", name, x=middle, y=_MARGIN - 7))
        parts.append(tag("text.end", name, x=_MARGIN - 6, y=middle + 4))
    whole = _MARGIN + lines * side
    about = {"role": "img", "aria_label": "bytes sent between each pair of ranks"}
    return tag("svg.map", *parts, viewBox=f"0 0 {whole} {whole}", width=whole, **about)
