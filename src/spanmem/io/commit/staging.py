"""The interface through which ranks write the files of an output that is not yet published."""

from contextlib import AbstractContextManager
from typing import Protocol

import pyarrow as pa

from spanmem.context import Context
from spanmem.io.filesystems.object_stores import CreateFile
from spanmem.io.filesystems.paths import StoragePath


class StagingFolder(Protocol):
    """The place where any rank puts the files of an unfinished output. It can be pickled."""

    @property
    def folder(self) -> StoragePath:
        """The folder in which the files lie while they are written."""

    def stored_name(self, name: str) -> str:
        """Return the name under which a file is stored here."""

    def put(self, name: str, data: bytes) -> None:
        """Write a small file durably."""

    def streams(self, ctx: Context, at_once: int = 1) -> AbstractContextManager[CreateFile]:
        """Reserve the memory to write ``at_once`` files at a time, and yield their opener."""

    def start_flush(self, sink: pa.NativeFile) -> None:
        """Start making durable what has been written to an open file."""

    def exists(self) -> bool:
        """Return whether this process sees the staging folder."""

    def discard(self) -> None:
        """Remove the staged files. If they have been published, the output stays whole."""
