"""The project's Markdown pages, and their fenced blocks."""

import functools
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "dropin/*.md", "docs/*.md")
    for path in sorted(ROOT.glob(pattern))
]


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@functools.cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def blocks(page):
    fences = [token for token in tokens(page) if token.type == "fence"]
    return [Block(page, fence.map[0] + 1, fence.info, fence.content) for fence in fences]


def find(page, words):
    """The one block of a page that has these words."""
    found = [block for block in blocks(page) if words in block.text]
    assert len(found) == 1, f"{len(found)} blocks of {page} have {words!r}; give words of just one"
    return found[0]
