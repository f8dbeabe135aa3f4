"""Keeps compiled kernels on disk, and finds the sources that each was made from."""

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from spanmem import _IMPORTED_NS
from spanmem.atomic_file import write_atomically

_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_IMPORT = re.compile(r"^from (spanmem[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_PACKAGE = Path(__file__).parents[2]
_CHECKSUM_BYTES = 32
_LONGEST_WAIT_SECONDS = 30  # The process that holds a lock may have been stopped.


def cached(cache_dir: str, name: str, inputs: object, build: Callable[[], bytes]) -> bytes:
    """Return what ``build`` gives, which must depend only on the ``repr`` of ``inputs``.

    Threads and processes may share the folder, and one waits for an entry that another is building.
    An entry that is damaged is built again, and a folder that cannot be written is done without.
    """
    entry = entry_path(cache_dir, name, inputs)
    if (code := _read(entry)) is not None:
        return code
    with _building(entry):
        if (code := _read(entry)) is not None:
            return code
        code = build()
        with contextlib.suppress(OSError), write_atomically(entry) as file:
            file.write(code + hashlib.sha256(code).digest())
    return code


def entry_path(cache_dir: str, name: str, inputs: object) -> Path:
    """Return the file in which `cached` keeps an entry."""
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    return Path(cache_dir, "kernels", f"{key}-{name}")


def _read(entry: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        code, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() == checksum:
            return code
    return None


@contextlib.contextmanager
def _building(entry: Path) -> Iterator[None]:
    """Hold an entry's file lock, if that can be had. It only keeps work from being done twice."""
    lock_file = entry.with_suffix(".lock")
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file = held.enter_context(open(lock_file, "ab"))
            held.callback(_release, file, lock_file)
            _acquire(file)
        yield


def _acquire(file: BinaryIO) -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.005)


def _release(file: BinaryIO, lock_file: Path) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if a fork has a copy.
        lock_file.unlink()


def cuda_sources(text: str, folder: Path) -> list[str]:
    """Return a source's text, and that of every header that it includes in quotes."""
    headers: dict[Path, str] = {}

    def add_headers(text: str, folder: Path) -> None:
        for name in _INCLUDE.findall(text):
            path = Path(os.path.normpath(folder / name))
            if path not in headers:
                headers[path] = path.read_text()
                add_headers(headers[path], path.parent)

    add_headers(text, folder)
    return [text, *headers.values()]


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
