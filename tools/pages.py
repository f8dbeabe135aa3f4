"""MkDocs's hooks, which add what is not in docs/: the README, the examples and the reference."""

import functools
import logging
import posixpath
import re
from pathlib import Path

import public  # MkDocs puts this folder on the path
from mkdocs.structure.files import File

_log = logging.getLogger("mkdocs.hooks.pages")
_OUTSIDE = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}
_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[)#])")

# Each page of the reference has a title, and the subpackages whose public classes and functions
# it describes.
_REFERENCE = {
    "ranks": ("Ranks", "launch context memory stats"),
    "collectives": ("Collectives", "shuffle collectives comm"),
    "tables": ("Datasets and tables", "query table"),
    "stores": ("Stores", "store"),
    "graphs": ("Graphs", "graph"),
    "workers": ("Dask workers", "cluster"),
    "errors": ("Errors", "errors"),
    **{name.rpartition(".")[2]: (f"spanmem.{name}", name) for name in public.PACKAGES},
}
_COMMANDS = """\
::: mkdocs-click
    :module: spanmem.cli
    :command: group
    :prog_name: spanmem
"""
_STYLE = ".md-grid { max-width: 74rem }"  # for code of 100 columns


def on_config(config):
    """The README's groups of pages are the menu."""
    manual = []
    for section in (public.ROOT / "README.md").read_text().split("\n### ")[1:]:
        heading = section.partition("\n")[0]
        links = re.findall(r"^- \[(.+?)\]\(docs/(.+?)\)", section, re.M)
        manual.append({heading: [{title: page} for title, page in links]})
    reference = [{title: f"reference/{name}.md"} for name, (title, _) in _REFERENCE.items()]
    config.nav = [
        {"Start": "index.md"},
        {"Manual": manual},
        {"Reference": [*reference, {"Commands": "reference/commands.md"}]},
        {"Examples": [_place(path) for path in _examples()]},
        {"Upgrading": "changelog.md"},
        {"Contributing": "contributing.md"},
    ]


def on_files(files, config):
    pages = {place: (public.ROOT / path).read_text() for path, place in _OUTSIDE.items()}
    for path in _examples():
        source = (public.ROOT / path).read_text()
        pages[_place(path)] = f"# {Path(path).name}\n\n````python\n{source}````\n"
    pages |= _reference() | {"reference/commands.md": _COMMANDS, "wide.css": _STYLE}
    for place, text in pages.items():
        files.append(File.generated(config, place, content=text))


def on_page_markdown(markdown, page, **others):
    """Links are written for the repository, where some files lie elsewhere than on the site."""
    place = page.file.src_uri
    if "/" in place:
        return markdown
    folder = "" if place in _OUTSIDE.values() else "docs"
    return _LINK.sub(lambda link: _place(posixpath.normpath(Path(folder, link[0]))), markdown)


def on_post_build(config):
    pages = "".join(path.read_text() for path in Path(config.site_dir).glob("reference/*.html"))
    shown = set(re.findall(r' id="(.+?)"', pages))
    for name, thing in _names().items():
        members = public.members(thing) if thing.is_class else {}
        for wanted in [name, *(f"{name}.{member}" for member in members if member[0] != "_")]:
            if wanted not in shown:
                _log.warning("the reference lacks %s", wanted)


@functools.cache
def _names():
    return public.names(*public.load("spanmem"))


def _examples():
    """And any other program that a page links to."""
    paths = set(public.ROOT.glob("examples/*.py"))
    for page in [*public.ROOT.glob("*.md"), *public.ROOT.glob("docs/*.md")]:
        paths |= {(page.parent / link).resolve() for link in _LINK.findall(page.read_text())}
    programs = [path for path in paths if path.suffix == ".py" and path.exists()]
    return sorted(str(path.relative_to(public.ROOT)) for path in programs)


def _place(path):
    if path.endswith(".py"):
        return f"{path.removesuffix('.py')}.md"
    return _OUTSIDE.get(path, path.removeprefix("docs/"))


def _reference():
    named = _names()
    results = public.results(named)
    pages = {name: f"# {title}\n" for name, (title, _) in _REFERENCE.items()}
    homes = {home: name for name, (_, found) in _REFERENCE.items() for home in found.split()}
    for name, thing in (named | results).items():
        home = next((home for home in homes if thing.path.startswith(f"spanmem.{home}.")), None)
        if home is None:
            _log.warning("%s is on no page of the reference; add it to %s", thing.path, __file__)
        elif name in results:
            options = "show_root_full_path: false, merge_init_into_class: false, filters: ['!^_']"
            pages[homes[home]] += f"\n::: {thing.path}\n    options: {{{options}}}\n"
        else:
            pages[homes[home]] += f"\n::: {name}\n"
    return {f"reference/{name}.md": text for name, text in pages.items()}
