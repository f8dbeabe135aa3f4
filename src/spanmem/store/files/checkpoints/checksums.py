"""A file of data and then a checksum for each block of it, so that any range can be verified."""

from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_64_intdigest

from spanmem.errors import DamagedData
from spanmem.io.filesystems.paths import StoragePath
from spanmem.memory.owner import closed_on_error
from spanmem.store.files.raw_bytes import bytes_of, read_exactly
from spanmem.store.files.types import HostRows

BLOCK_BYTES = 64 << 10
_CHECKSUM_BYTES = 8


class ChecksumWriter:
    """Appends arrays to an open file. The caller calls `finish`, and then closes the file."""

    def __init__(self, sink: Any) -> None:
        self._sink = sink
        self._checksums = bytearray()
        self._block_hash = xxh3_64()
        self._bytes_in_block = 0

    def write(self, array: HostRows) -> None:
        data = bytes_of(array).data
        self._sink.write(data)
        while data:
            count = min(BLOCK_BYTES - self._bytes_in_block, len(data))
            self._block_hash.update(data[:count])
            self._bytes_in_block += count
            data = data[count:]
            if self._bytes_in_block == BLOCK_BYTES:
                self._end_block()

    def _end_block(self) -> None:
        self._checksums += self._block_hash.intdigest().to_bytes(_CHECKSUM_BYTES, "little")
        self._block_hash.reset()
        self._bytes_in_block = 0

    def finish(self) -> str:
        """Write the checksums, and return their own checksum, which stands for the whole file."""
        if self._bytes_in_block:
            self._end_block()
        self._sink.write(self._checksums)
        return xxh3_64_hexdigest(self._checksums)


class ChecksumReader:
    """Reads verified ranges of a file with ``nbytes`` of data, given what `finish` returned."""

    def __init__(self, path: StoragePath, nbytes: int, checksum: str) -> None:
        self._label = path.label
        self._nbytes = nbytes
        try:
            self._file = path.open()
        except FileNotFoundError:
            raise self._damaged("is missing") from None
        with closed_on_error(self):
            self._checksums = self._read_checksums(checksum)

    def _read_checksums(self, checksum: str) -> HostRows:
        blocks = -(-self._nbytes // BLOCK_BYTES)
        expected_size = self._nbytes + blocks * _CHECKSUM_BYTES
        size = self._file.size()
        if size != expected_size:
            raise self._damaged(f"has {size:,} bytes, but was saved with {expected_size:,}")
        checksums = np.empty(blocks, "<u8")
        read_exactly(self._file, self._nbytes, checksums, self._label)
        if xxh3_64_hexdigest(checksums.data) != checksum:
            raise self._damaged("is damaged, or is not the file that was saved under that name")
        return checksums

    def read(self, start: int, stop: int) -> HostRows:
        """Return a range of bytes, once all the blocks that it touches are verified."""
        first_block = start // BLOCK_BYTES
        stop_block = -(-stop // BLOCK_BYTES)
        offset = first_block * BLOCK_BYTES
        data = np.empty(min(stop_block * BLOCK_BYTES, self._nbytes) - offset, np.uint8)
        read_exactly(self._file, offset, data, self._label)
        for block, expected in enumerate(self._checksums[first_block:stop_block].tolist()):
            position = block * BLOCK_BYTES
            if xxh3_64_intdigest(data.data[position : position + BLOCK_BYTES]) != expected:
                raise self._damaged(f"is damaged in the block at byte {offset + position:,}")
        return data[start - offset : stop - offset]

    def close(self) -> None:
        self._file.close()

    def _damaged(self, fault: str) -> DamagedData:
        return DamagedData(f"{self._label} {fault}; copy it again, or use another checkpoint")
