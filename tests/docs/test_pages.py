"""What holds of every page: its blocks are tested, and its links, names and flags exist."""

import functools
import importlib
import inspect
import itertools
import re
import shlex
import tomllib
from collections import Counter

import click
import pytest

import spanmem as sm
from benchmarks import chart
from spanmem.cli import group
from tests.docs import pages
from tests.docs.pages import PAGES, ROOT

SHELLS = ("console", "sh", "bash")


def test_every_block_has_a_test_that_runs_it_or_says_why_not():
    tested = set()
    for path in (ROOT / "tests").rglob("test_*.py"):
        if "tests.docs.snippet" in path.read_text():
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            for test in filter(inspect.isfunction, vars(importlib.import_module(name)).values()):
                for mark in getattr(test, "pytestmark", ()):
                    if mark.name == "block":
                        runs = {"snippet", "clone"} & inspect.signature(test).parameters.keys()
                        assert runs or mark.kwargs["because"]
                        tested.add(pages.find(*mark.args))
    blocks = [block for page in PAGES for block in pages.blocks(page)]
    untested = [str(block) for block in blocks if block not in tested]
    assert blocks and not untested, f"no test for {untested}; see tests/docs/snippet.py"


def inline(page, kind):
    return [
        part for token in pages.tokens(page) for part in token.children or () if part.type == kind
    ]


@functools.cache
def anchors(page):
    """As GitHub makes them."""
    tokens, seen, found = pages.tokens(page), Counter(), set()
    for opening, heading in itertools.pairwise(tokens):
        if opening.type == "heading_open":
            words = "".join(part.content for part in heading.children).lower()
            slug = re.sub(r"[^\w\- ]", "", words).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    links = [link.attrs["href"] for link in inline(page, "link_open")]
    links += [image.attrs["src"] for image in inline(page, "image")]
    for link in links:
        if not link.startswith("https://"):
            file, _, anchor = link.partition("#")
            target = ((ROOT / page).parent / file).resolve() if file else ROOT / page
            assert target.exists(), link
            assert not anchor or anchor in anchors(str(target.relative_to(ROOT))), link


@pytest.mark.parametrize("page", PAGES)
def test_names_in_the_text_exist(page):
    for code in inline(page, "code_inline"):
        for name, member in re.findall(r"\bsm\.(\w+)(?:\.(\w+))?", code.content):
            if name not in ("compat", "dask", "pyg", "ray", "torch"):  # those need extras
                assert not member or hasattr(getattr(sm, name), member), code.content
                assert hasattr(sm, name), code.content


def check_flags(command, words):
    """Those of one of click's commands, up to the program that ``spanmem run`` starts."""
    while isinstance(command, click.Group):
        command, words = command.commands[words[0]], words[1:]
    known = {flag for option in command.params for flag in option.opts + option.secondary_opts}
    for word in words:
        if word.endswith(".py"):
            break
        assert not word.startswith("-") or word in known, f"{command.name} has no {word}"


def check_command(words):
    from distributed.cli.dask_scheduler import main as scheduler

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    match words:
        case ["spanmem", *rest]:
            check_flags(group, [word.strip("[]") for word in rest])
        case ["dask", "scheduler", *rest]:
            check_flags(scheduler, rest)
        case ["srun", *rest] if "spanmem" in rest:
            check_command(rest[rest.index("spanmem") :])
        case ["make", target, *_]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["pip", "install", *rest]:
            for extras in re.findall(r"\.\[(.*?)\]", " ".join(rest)):
                assert set(extras.split(",")) <= project["optional-dependencies"].keys()


@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(b.language in SHELLS for b in pages.blocks(p))]
)
def test_commands_have_their_flags_targets_and_extras(page):
    for block in pages.blocks(page):
        if block.language in SHELLS:
            for line in re.sub(r"\\?\n +|\\\n", " ", block.text).splitlines():
                check_command(shlex.split(line, comments=True))


def test_the_chart_shows_the_tables():
    page = "| case | speedup | target |\n|---|---|---|\n| `a` | 2.5 | 3 |\n| `b` | 1 | |\n"
    assert chart.speedups(page) == [("a", 2.5, 3)]
    assert (chart.DOCS / "performance.svg").read_text() == chart.current(), "run benchmarks.chart"
