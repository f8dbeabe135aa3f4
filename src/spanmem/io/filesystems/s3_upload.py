"""Streams files to S3 in parts, through a fixed number of buffers."""

import contextlib
import hashlib
import io
import tempfile
import threading
from base64 import b64encode
from collections.abc import Iterator
from concurrent.futures import Future, wait
from http import HTTPStatus
from typing import IO, Any

import pyarrow as pa

from spanmem.errors import DiskFull
from spanmem.io.filesystems.s3 import RetryingS3FileSystem, S3Error, address, with_retries
from spanmem.memory.pools.spill_folder import SpillFolder
from spanmem.threads import ThreadPool

PART_BYTES = 8 << 20
MAX_PARTS = 10_000
_DIGEST_BLOCK_BYTES = 256 << 10
_MAX_DOUBLINGS = 9  # A part may have up to 5 GiB.


def part_bytes(number: int) -> int:
    """Return the size of a part, counting from 1.

    S3 takes 10,000 parts for an object. The first half are equal, which some other stores require.
    The rest double in size every 500, and so reach an object of 5 TiB.
    """
    past_half = number - MAX_PARTS // 2
    doublings = -(-past_half // (MAX_PARTS // 20))
    return PART_BYTES << min(max(doublings, 0), _MAX_DOUBLINGS)


class PartBuffers:
    """Buffers for ``count`` parts, and the threads that send them. Files share both.

    A writer waits while all are taken, which holds it to the speed of the store. A part of more
    than ``bytes_each`` moves to a temporary file in ``spill_folder``.
    """

    def __init__(self, count: int, bytes_each: int, spill_folder: SpillFolder) -> None:
        self._free = threading.Semaphore(count)
        self._bytes_each = bytes_each
        self._spill_folder = spill_folder
        self.senders = ThreadPool("upload", count)

    def take(self) -> IO[bytes]:
        """Wait for an empty buffer. The caller must `release` it."""
        self._free.acquire()
        return tempfile.SpooledTemporaryFile(self._bytes_each, dir=self._spill_folder.path)

    def append(self, buffer: IO[bytes], data: memoryview) -> None:
        """Write to a buffer. Raise `DiskFull` if that needs a disk, and there is none."""
        if self._spill_folder.refusal and buffer.tell() + len(data) > self._bytes_each:
            raise DiskFull(self._spill_folder.refusal)
        buffer.write(data)

    def release(self, buffer: IO[bytes]) -> None:
        buffer.close()
        self._free.release()

    def close(self) -> None:
        self.senders.shutdown()


@contextlib.contextmanager
def upload(
    system: RetryingS3FileSystem, path: str, buffers: PartBuffers
) -> Iterator[pa.NativeFile]:
    """Open a stream whose bytes become an object when the block ends, or nothing on an error."""
    stream = _UploadStream(system, path, buffers)
    try:
        yield pa.PythonFile(stream, "w")
        stream.complete()
    except BaseException:
        stream.abort()
        raise


def content_md5(body: IO[bytes]) -> str:
    """Return the header by which S3 checks that a body arrived unchanged."""
    body.seek(0)
    digest = hashlib.md5(usedforsecurity=False)
    while block := body.read(_DIGEST_BLOCK_BYTES):
        digest.update(block)
    return b64encode(digest.digest()).decode()


class _UploadStream:
    """One object being written. It becomes a multipart upload once it outgrows its first part."""

    closed = False  # pyarrow reads this of any Python file.

    def __init__(self, system: RetryingS3FileSystem, path: str, buffers: PartBuffers) -> None:
        self._system = system
        self._path = path
        self._buffers = buffers
        self._current_part: IO[bytes] | None = None
        self._part_uploads: list[Future[str]] = []
        self._upload_id: str | None = None
        self._position = 0
        self._stopped = threading.Event()
        self._first_error: BaseException | None = None

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        """Do nothing: a Parquet writer closes its stream after an error too."""

    def write(self, data: Any) -> None:
        rest = memoryview(data).cast("B")
        while rest:
            self._raise_any_error()
            capacity = part_bytes(len(self._part_uploads) + 1)
            self._current_part = self._current_part or self._buffers.take()
            count = min(len(rest), capacity - self._current_part.tell())
            self._buffers.append(self._current_part, rest[:count])
            self._position += count
            rest = rest[count:]
            if self._current_part.tell() == capacity:
                self._send_part()

    def complete(self) -> None:
        """Send what is left, wait for all parts, and make the object appear."""
        if self._upload_id is None:
            self._send(
                "put_object", self._current_part or io.BytesIO(), **self._system.object_options
            )
            self._release_unsent()
            return
        if self._current_part:
            self._send_part()
        wait(self._part_uploads)
        self._raise_any_error()
        parts = [
            {"PartNumber": number, "ETag": sent.result()}
            for number, sent in enumerate(self._part_uploads, 1)
        ]
        try:
            self._request("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except S3Error as error:
            # If the reply to a first try was lost, the upload has ended and the object is there.
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            if self._system.get_file_info(self._path).size != self._position:
                raise

    def abort(self) -> None:
        """Abort the upload once its parts have stopped, since S3 may keep one that is in flight."""
        self._stopped.set()
        self._release_unsent()
        wait(self._part_uploads)
        if self._upload_id is not None:
            with contextlib.suppress(S3Error):
                self._request("abort_multipart_upload")

    def _send_part(self) -> None:
        """Hand the current part to a sending thread, and start the multipart upload if need be."""
        if self._upload_id is None:
            options = self._system.object_options
            reply = self._system.request("create_multipart_upload", self._path, **options)
            self._upload_id = reply["UploadId"]
        assert self._current_part
        number = len(self._part_uploads) + 1
        self._part_uploads.append(
            self._buffers.senders.submit(self._upload_part, self._current_part, number)
        )
        self._current_part = None

    def _upload_part(self, body: IO[bytes], number: int) -> str:
        """Send one part and free its buffer, on a sending thread. Returns the part's ETag."""
        try:
            self._raise_any_error()
            reply = self._send("upload_part", body, UploadId=self._upload_id, PartNumber=number)
            return str(reply["ETag"])
        except BaseException as error:
            self._first_error = self._first_error or error
            self._stopped.set()
            raise
        finally:
            self._buffers.release(body)

    def _send(self, operation: str, body: IO[bytes], **parameters: Any) -> dict[str, Any]:
        """Call an operation that has a body, with a checksum and with retries."""
        call = getattr(self._system.client, operation)
        parameters |= address(self._path) | {"ContentMD5": content_md5(body)}

        def from_the_start() -> dict[str, Any]:
            body.seek(0)
            return dict(call(Body=body, **parameters))

        return with_retries(from_the_start, self._path, self._stopped)

    def _request(self, operation: str, **parameters: Any) -> None:
        self._system.request(operation, self._path, UploadId=self._upload_id, **parameters)

    def _raise_any_error(self) -> None:
        if self._stopped.is_set():
            raise self._first_error or S3Error(f"the upload of s3://{self._path} was aborted")

    def _release_unsent(self) -> None:
        if self._current_part:
            self._buffers.release(self._current_part)
            self._current_part = None
