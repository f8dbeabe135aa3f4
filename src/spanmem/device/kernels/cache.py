"""Keeps compiled kernels on disk, and finds the sources that each was made from."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from spanmem import _IMPORTED_NS
from spanmem.atomic_file import write_atomically

_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_IMPORT = re.compile(r"^from (spanmem[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_PACKAGE = Path(__file__).parents[2]
_CHECKSUM_BYTES = 32


def cached(cache_dir: str, name: str, inputs: object, build: Callable[[], bytes]) -> bytes:
    """Return what ``build`` gives, which must depend only on the ``repr`` of ``inputs``.

    Processes may share the folder. An entry that is damaged is built again, and a folder that
    cannot be written is done without.
    """
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    entry = Path(cache_dir, "kernels", f"{key}-{name}")
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        code, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() == checksum:
            return code
    code = build()
    with contextlib.suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with write_atomically(entry) as file:
            file.write(code + hashlib.sha256(code).digest())
    return code


def cuda_sources(path: Path) -> list[str]:
    """Return a file's text, and that of every header that it includes in quotes."""
    text = path.read_text()
    sources = [text]
    for header in _INCLUDE.findall(text):
        sources += cuda_sources(path.parent / header)
    return sources


def module_of(path: Path) -> str:
    """Return the name under which a file of a package is imported."""
    names = [path.stem]
    for folder in path.parents:
        if not (folder / "__init__.py").exists():
            break
        names.append(folder.name)
    return ".".join(reversed(names))


@functools.cache
def python_digest(path: Path) -> str:
    """Return a digest of a file, and of all our modules that could give it a kernel or constant."""
    digests: dict[Path, str] = {}
    waiting = [path]
    while waiting:
        file = waiting.pop()
        if file not in digests:
            digests[file], imported = _digest_and_imports(file)
            waiting += imported
    return hashlib.sha256("".join(sorted(digests.values())).encode()).hexdigest()


@functools.cache
def _digest_and_imports(path: Path) -> tuple[str, list[Path]]:
    text = path.read_bytes()
    imported: list[Path] = []
    for module, names in _IMPORT.findall(text.decode()):
        files = _files_of(module)
        imported += files
        if files and files[0].stem == "__init__":
            for name in re.findall(r"\w+", names):
                imported += _files_of(f"{module}.{name}")
    if path.is_relative_to(_PACKAGE) and path.stat().st_ctime_ns > _IMPORTED_NS:
        # It was upgraded under this process, which may still hold the module as it was.
        text = os.urandom(16)
    return hashlib.sha256(text).hexdigest(), imported


def _files_of(module: str) -> list[Path]:
    """Return the file of a module without importing it, or nothing if it is none of ours."""
    stem = _PACKAGE.parent.joinpath(*module.split("."))
    return [file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()]
