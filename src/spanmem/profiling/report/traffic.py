"""The section on traffic: who sent how much to whom, and by which lane."""

from collections import Counter
from xml.etree.ElementTree import Element

from spanmem.config import format_size
from spanmem.profiling.report.analysis import TraceAnalysis
from spanmem.profiling.report.formatting import listed
from spanmem.profiling.report.markup import Child, table, tag

_MOST_LINES = 64
_MOST_WITH_FIGURES = 8
_CELL = 10
_MARGIN = 34
_SMALL = "Small values travel in control messages, and are not counted."

_Pairs = Counter[tuple[int, int]]


def between_ranks(findings: TraceAnalysis) -> list[Child]:
    size = findings.trace.size
    group = -(-size // _MOST_LINES)
    pairs, lanes = _Pairs(), Counter[str]()
    for rank in findings.ranks:
        for peer, lane, nbytes in rank.sent:
            pairs[rank.rank // group, peer // group] += nbytes
            lanes[lane] += nbytes
    if size == 1:
        return [tag("p", "There is one rank, so nothing was sent.")]
    if not lanes.total():
        return [tag("p", f"No payload was sent. {_SMALL}")]
    ways = listed([f"{format_size(n)} by “{lane}”" for lane, n in lanes.most_common()], 8)
    grouped = f", in groups of {group} ranks" * (group > 1)
    note = (
        f"A row is a sender and a column a receiver{grouped}. The strongest colour is "
        f"{format_size(max(pairs.values()))}. {_SMALL}"
    )
    matrix = _figures(pairs, size) if size <= _MOST_WITH_FIGURES else _map(pairs, size, group)
    return [tag("p", f"The ranks sent {ways}."), matrix, tag("p.note", note)]


def _figures(pairs: _Pairs, size: int) -> Element:
    most = max(pairs.values())

    def cell(nbytes: int) -> Element:
        shade = f"--heat:{nbytes / most:.2f}"
        return tag("td.heat", format_size(nbytes), style=shade) if nbytes else tag("td", "·")

    rows = (
        tag("tr", tag("td", f"from {source}"), *(cell(pairs[source, n]) for n in range(size)))
        for source in range(size)
    )
    return tag("div.matrix", table(["", *(f"to {n}" for n in range(size))], rows))


def _map(pairs: _Pairs, size: int, group: int) -> Element:
    lines, most = -(-size // group), max(pairs.values())
    side = _CELL * _MOST_LINES // lines if lines > 20 else 3 * _CELL

    def square(kind: str, line: int, column: int, across: int, *inside: Child) -> Element:
        x, y = _MARGIN + column * side, _MARGIN + line * side
        return tag(kind, *inside, x=x, y=y, width=across * side, height=across * side)

    parts = [square("rect.ground", 0, 0, lines)]
    for (source, goal), nbytes in sorted(pairs.items()):
        title = tag("title", f"{source * group} to {goal * group}: {format_size(nbytes)}")
        parts.append(cell := square("rect.heat", source, goal, 1, title))
        cell.set("opacity", f"{0.08 + 0.92 * nbytes / most:.2f}")
    for line in range(0, lines, 1 if lines <= 20 else 4):
        middle, name = _MARGIN + (line + 0.5) * side, str(line * group)
        parts.append(tag("text.middle", name, x=middle, y=_MARGIN - 7))
        parts.append(tag("text.end", name, x=_MARGIN - 6, y=middle + 4))
    whole = _MARGIN + lines * side
    about = {"role": "img", "aria_label": "bytes sent between each pair of ranks"}
    return tag("svg.map", *parts, viewBox=f"0 0 {whole} {whole}", width=whole, **about)
