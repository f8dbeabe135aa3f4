"""Writes and deletes objects, in one way for S3 and in another for any other file system."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.fs as pafs

from spanmem.context import Context
from spanmem.io.filesystems import s3_upload
from spanmem.io.filesystems.s3 import RetryingS3FileSystem, S3Error, address, with_retries
from spanmem.memory.buffer import Tier

_MAX_PARTS_IN_FLIGHT = 16


CreateFile = Callable[[str], AbstractContextManager[pa.NativeFile]]
"""A function that opens a new file for writing. The file is durable once the block ends."""


class ObjectStore(Protocol):
    """The operations that write an output. Paths are those of pyarrow's file system."""

    def put(self, path: str, data: bytes) -> None:
        """Write a small object in one request."""

    def put_if_unchanged(self, path: str, data: bytes, expected: bytes | None) -> bool:
        """Write an object, unless the store can tell that it no longer holds ``expected``.

        None expects no object. Returns whether the object was written.
        """

    def streams(self, ctx: Context, at_once: int) -> AbstractContextManager[CreateFile]:
        """Reserve host memory for writing ``at_once`` large objects at a time."""

    def throttle(self, sink: pa.NativeFile) -> None:
        """Wait until no more of a stream is queued than has been reserved."""

    def delete(self, path: str) -> None:
        """Delete an object, if it is there."""

    def abort_uploads(self, folder: str, is_abandoned: Callable[[str], bool]) -> None:
        """Free the unfinished uploads into a folder, chosen by their files' names."""


def object_store(system: pafs.FileSystem) -> ObjectStore:
    """Return the `ObjectStore` that suits a file system."""
    return (
        S3ObjectStore(system)
        if isinstance(system, RetryingS3FileSystem)
        else GenericObjectStore(system)
    )


@dataclass(frozen=True)
class GenericObjectStore:
    """An `ObjectStore` that leaves retries and unfinished uploads to the file system's library."""

    system: pafs.FileSystem

    def put(self, path: str, data: bytes) -> None:
        with self._create(path) as sink:
            sink.write(data)

    def put_if_unchanged(self, path: str, data: bytes, expected: bytes | None) -> bool:
        self.put(path, data)
        return True

    def streams(self, ctx: Context, at_once: int) -> AbstractContextManager[CreateFile]:
        return contextlib.nullcontext(self._create)

    def throttle(self, sink: pa.NativeFile) -> None:
        sink.flush()

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.system.delete_file(path)

    def abort_uploads(self, folder: str, is_abandoned: Callable[[str], bool]) -> None:
        pass

    def _create(self, path: str) -> pa.NativeFile:
        return self.system.open_output_stream(path, compression=None)


@dataclass(frozen=True)
class S3ObjectStore:
    """An `ObjectStore` with conditional puts, retries, and uploads that can be aborted."""

    system: RetryingS3FileSystem

    def put(self, path: str, data: bytes, **condition: str) -> None:
        checksum = s3_upload.content_md5(io.BytesIO(data))
        options = self.system.object_options | condition
        self.system.request("put_object", path, Body=data, ContentMD5=checksum, **options)

    def put_if_unchanged(self, path: str, data: bytes, expected: bytes | None) -> bool:
        found, etag = self._get(path)
        if found != expected:
            return False
        condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
        try:
            self.put(path, data, **condition)
        except S3Error as error:
            if error.status == HTTPStatus.NOT_IMPLEMENTED:  # The store has no conditional put.
                self.put(path, data)
            elif error.status in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.NOT_FOUND):
                # A retry fails in this way too, if only the reply to the first try was lost.
                return self._get(path)[0] == data
            else:
                raise
        return True

    @contextlib.contextmanager
    def streams(self, ctx: Context, at_once: int) -> Iterator[CreateFile]:
        runtime = ctx.runtime
        budget = runtime.working_bytes(Tier.HOST) // 4
        whole_parts = min(budget // s3_upload.PART_BYTES, _MAX_PARTS_IN_FLIGHT)
        count = max(whole_parts, at_once)  # Each open object needs a buffer.
        bytes_each = min(s3_upload.PART_BYTES, budget // count)
        buffers = s3_upload.PartBuffers(count, bytes_each, runtime.memory.disk.folder)
        with closing(ctx.memory.reserve(count * bytes_each, "host")), closing(buffers):
            yield lambda path: s3_upload.upload(self.system, path, buffers)

    def throttle(self, sink: pa.NativeFile) -> None:
        """Do nothing, since a write waits for a free buffer."""

    def delete(self, path: str) -> None:
        try:
            self.system.request("delete_object", path)
        except S3Error as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    def abort_uploads(self, folder: str, is_abandoned: Callable[[str], bool]) -> None:
        """Abort them if this user may, since listing uploads takes a permission of its own."""
        bucket, prefix = address(folder + "/").values()

        def list_uploads() -> list[dict[str, Any]]:
            paginator = self.system.client.get_paginator("list_multipart_uploads")
            pages = paginator.paginate(Bucket=bucket, Prefix=prefix)
            return [upload for page in pages for upload in page.get("Uploads", [])]

        with contextlib.suppress(S3Error):
            for upload in with_retries(list_uploads, folder):
                if is_abandoned(upload["Key"].removeprefix(prefix)):
                    path = os.path.join(bucket, upload["Key"])
                    self.system.request("abort_multipart_upload", path, UploadId=upload["UploadId"])

    def _get(self, path: str) -> tuple[bytes | None, str | None]:
        """Return an object's bytes and its ETag, or two Nones if it is not there."""

        def get() -> tuple[bytes, str]:
            reply = self.system.client.get_object(**address(path))
            return reply["Body"].read(), reply["ETag"]

        try:
            return with_retries(get, path)
        except S3Error as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None, None
