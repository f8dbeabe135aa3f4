"""Draws docs/performance.svg from the tables of docs/performance.md."""

import math
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_LEFT, _WIDTH, _TOP, _ROW = 180, 560, 44, 18
_LEAST, _MOST = 0.08, 64
_MET, _MISSED = "#16806a", "#c8601a"


def speedups(page: str) -> list[tuple[str, float, float]]:
    """The name, speedup and target of each case that has a target."""
    found, heads = [], []
    for line in page.splitlines():
        cells = [cell.strip(" `") for cell in line.split("|")[1:-1]]
        if not cells or cells[0] == "case":
            heads = cells
        elif heads[-2:] == ["speedup", "target"] and cells[-1].strip("-"):
            found.append((cells[0], float(cells[-2]), float(cells[-1])))
    return found


def _x(speedup: float) -> int:
    return round(_LEFT + _WIDTH * math.log(speedup / _LEAST, _MOST / _LEAST))


def _text(x: int, y: int, words: object, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'


def draw(cases: list[tuple[str, float, float]]) -> str:
    width, height = _LEFT + _WIDTH, _TOP + _ROW * len(cases) + 8
    title = "Speedup over each baseline. A tick is the target, and orange misses it."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(width // 2, 16, title, "middle"),
    ]
    for step in (0.1, 0.3, 1, 3, 10, 30):
        colour = "#888" if step == 1 else "#e4e4e4"
        parts.append(f'<path d="M{_x(step)} {_TOP - 2}V{height}" stroke="{colour}"/>')
        parts.append(_text(_x(step), _TOP - 7, step, "middle"))
    for row, (name, speedup, target) in enumerate(cases):
        y, colour = _TOP + _ROW * row + _ROW // 2, _MET if speedup >= target else _MISSED
        parts += [
            _text(_LEFT - 8, y + 4, name, "end"),
            f'<path d="M{_x(1)} {y}H{_x(speedup)}" stroke="{colour}" stroke-width="10"/>',
            f'<path d="M{_x(target)} {y - 7}v14" stroke="#222" stroke-width="2"/>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def current() -> str:
    return draw(speedups((DOCS / "performance.md").read_text()))


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(current())
