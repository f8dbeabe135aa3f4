"""Writes a query's rows to one file, which appears whole or not at all.

The rows come to the caller in order, a batch at a time, and Polars encodes them there. So each of
its options means what it does in Polars.
"""

import contextlib
import errno
import os
import queue
import stat
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from spanmem.atomic_file import write_atomically
from spanmem.errors import Unsupported
from spanmem.polars._execution.ranks import Ranks
from spanmem.threads import ThreadPool

_SLICE_BYTES = 4 << 20
"""Polars holds a few frames for each of its threads, so it is given small ones."""
_POLL_SECONDS = 0.05
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}

Sink = Callable[[pl.LazyFrame, Any], None]
"""One of Polars' own sinks with its options, which takes a lazy frame and a path or a file."""


def refusal_of(path: Any, options: Mapping[str, Any]) -> Unsupported | None:
    """Say what there is about a sink that only Polars can do, if anything."""
    if isinstance(path, pl.PartitionBy):
        return Unsupported("a sink with PartitionBy")
    if options.get("sinked_paths_callback") is not None:
        return Unsupported("a sink with a callback")
    if options.get("check_extension") and isinstance(path, str | os.PathLike):
        implied = _COMPRESSIONS.get(os.path.splitext(path)[1], "uncompressed")
        if implied != options["compression"]:
            return Unsupported("a sink whose compression is not what the file's name says")
    return None


def write_whole(path: Any, makes_folders: bool, write: Callable[[Any], None]) -> None:
    """Call ``write`` with a new file that then replaces ``path``, and takes its permissions.

    An open file, a pipe or a URL is passed on as it is. An upload appears only when it is complete.
    """
    if not isinstance(path, str | os.PathLike) or "://" in str(path).removeprefix("file://"):
        write(path)
        return
    path = os.path.expanduser(os.fspath(path).removeprefix("file://"))
    if os.path.isdir(path) or path.endswith("/"):
        raise IsADirectoryError(errno.EISDIR, "a sink writes one file, and this is a folder", path)
    old_mode = os.stat(path).st_mode if os.path.exists(path) else None
    if old_mode is not None and not stat.S_ISREG(old_mode):
        write(path)
        return
    if old_mode is not None and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    path = os.path.realpath(path)
    if makes_folders:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    with write_atomically(path, 0o666 if old_mode is None else 0o600) as file:
        if old_mode is not None:
            os.fchmod(file.fileno(), stat.S_IMODE(old_mode))
        write(file)


def write_frames(
    ranks: Ranks,
    frames: Generator[pl.DataFrame],
    schema: pl.Schema,
    sink: Sink,
    path: Any,
    makes_folders: bool,
) -> None:
    """Run a query into a file. Inside a job, the first rank writes it."""
    with contextlib.closing(frames), contextlib.closing(_Writer(schema, sink)) as writer:
        ranks.once(partial(writer.start, path, makes_folders))
        for frame in frames:
            ranks.once(partial(writer.write, frame))
        ranks.once(writer.finish)


class _Writer:
    """Feeds a sink of Polars' that runs on another thread, since that pulls its rows."""

    def __init__(self, schema: pl.Schema, sink: Sink) -> None:
        self._schema = schema
        self._sink_to = sink
        self._frames = queue.Queue[pl.DataFrame | Exception | None](maxsize=1)
        self._is_open = Future[None]()
        self._thread = ThreadPool("sink", 1)
        self._sink: Future[None] | None = None

    def start(self, path: Any, makes_folders: bool) -> None:
        """Open the file, so that a bad path or option raises before the query runs."""
        self._sink = self._thread.submit(write_whole, path, makes_folders, self._run)
        wait([self._sink, self._is_open], return_when=FIRST_COMPLETED)
        if self._sink.done():
            self._sink.result()

    def write(self, frame: pl.DataFrame) -> None:
        rows = int(frame.height * _SLICE_BYTES / max(frame.estimated_size(), 1))
        for piece in frame.iter_slices(max(rows, 1)):
            self._put(piece)

    def finish(self) -> None:
        assert self._sink
        self._put(None)
        self._sink.result()

    def close(self) -> None:
        """Abandon the file, unless it is finished."""
        if self._sink and not self._sink.done():
            with contextlib.suppress(Exception):
                self._put(RuntimeError("the query has failed"))
        self._thread.shutdown()

    def _put(self, item: pl.DataFrame | Exception | None) -> None:
        """Hand over a frame, an error or the end. Raises the sink's error if that has failed."""
        assert self._sink
        while not self._sink.done():
            with contextlib.suppress(queue.Full):
                self._frames.put(item, timeout=_POLL_SECONDS)
                return
        self._sink.result()

    def _run(self, file: Any) -> None:
        self._sink_to(register_io_source(self._pull, schema=self._schema), file)

    def _pull(self, *pushed_down: object) -> Iterator[pl.DataFrame]:
        self._is_open.set_result(None)
        while not (self._sink and self._sink.done()):
            try:
                item = self._frames.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(item, Exception):
                raise item
            if item is None:
                return
            yield item
