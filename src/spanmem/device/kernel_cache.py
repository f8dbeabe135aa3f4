"""Keeps compiled kernels on disk, and knows which sources each was made from."""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import spanmem

_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_IMPORT = re.compile(r"^from (spanmem[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_ROOT = Path(__file__).parents[2]


def cached(cache_dir: str, name: str, recipe: object, build: Callable[[], bytes]) -> bytes:
    """What ``build`` gives, which must depend only on the ``repr`` of ``recipe``.

    Processes may share the folder. An entry that is damaged is built again, and a folder that
    cannot be written is done without.
    """
    key = hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]
    entry = Path(cache_dir, "kernels", f"{key}-{name}")
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if hashlib.sha256(stored[:-32]).digest() == stored[-32:]:
            return stored[:-32]
    code = build()
    with contextlib.suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as draft:
            Path(draft, name).write_bytes(code + hashlib.sha256(code).digest())
            os.replace(Path(draft, name), entry)
    return code


def cuda_sources(path: Path) -> list[str]:
    """A file's text, and that of every header that it includes in quotes."""
    text = path.read_text()
    headers = (path.parent / name for name in _INCLUDE.findall(text))
    return [text, *(source for header in headers for source in cuda_sources(header))]


def numba_options() -> list[str | None]:
    """Those of its variables that change the code that it makes."""
    names = "OPT", "CPU_NAME", "CPU_FEATURES", "DEBUGINFO", "BOUNDSCHECK", "LOOP_VECTORIZE"
    return [os.environ.get(f"NUMBA_{name}") for name in names]


def file_of(module: str) -> Path | None:
    """Without importing it. None if the name is of no module of ours."""
    stem = _ROOT.joinpath(*module.split("."))
    return next(filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py")), None)


@functools.cache
def python_digest(path: Path) -> str:
    """Of a file, and of all our modules from which it could take a kernel or a constant."""
    digests, waiting = dict[Path, str](), [path]
    while waiting:
        if (file := waiting.pop()) not in digests:
            digests[file], imported = _survey(file)
            waiting += imported
    return hashlib.sha256("".join(sorted(digests.values())).encode()).hexdigest()


@functools.cache
def _survey(path: Path) -> tuple[str, list[Path]]:
    text, imported = path.read_bytes(), []
    for module, names in _IMPORT.findall(text.decode(errors="replace")):
        if file := file_of(module):
            inside = re.findall(r"\w+", names) if file.stem == "__init__" else []
            imported += [file, *filter(None, (file_of(f"{module}.{name}") for name in inside))]
    if path.is_relative_to(_ROOT / "spanmem") and path.stat().st_ctime_ns > spanmem._IMPORTED_NS:
        text = os.urandom(16)  # upgraded under this process, which may hold the module as it was
    return hashlib.sha256(text).hexdigest(), imported
