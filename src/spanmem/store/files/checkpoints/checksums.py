"""A file of bytes and then a checksum for each block of them, so that any range can be verified."""

from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_64_intdigest

from spanmem.errors import DamagedData
from spanmem.io.filesystems.paths import StoragePath
from spanmem.memory.owner import closed_on_error
from spanmem.store.files.types import HostRows

BLOCK_BYTES = 64 << 10
_SUM_BYTES = 8


def bytes_of(array: HostRows) -> HostRows:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def read_into(file: Any, offset: int, target: HostRows, label: str) -> None:
    file.seek(offset)
    left = bytes_of(target).data
    while left:
        if not (count := file.readinto(left)):
            raise DamagedData(f"{label} was cut off while it was being read")
        left = left[count:]


class ChecksumWriter:
    def __init__(self, sink: Any) -> None:
        self._sink, self._sums = sink, bytearray()
        self._block, self._filled = xxh3_64(), 0

    def write(self, array: HostRows) -> None:
        left = bytes_of(array).data
        self._sink.write(left)
        while left:
            count = min(BLOCK_BYTES - self._filled, len(left))
            self._block.update(left[:count])
            self._filled, left = self._filled + count, left[count:]
            if self._filled == BLOCK_BYTES:
                self._end_block()

    def _end_block(self) -> None:
        self._sums += self._block.intdigest().to_bytes(_SUM_BYTES, "little")
        self._block.reset()
        self._filled = 0

    def finish(self) -> str:
        """Gives the checksum of the checksums, which stands for the whole file."""
        if self._filled:
            self._end_block()
        self._sink.write(self._sums)
        return xxh3_64_hexdigest(self._sums)


class ChecksumReader:
    """``nbytes`` leaves out the checksums."""

    def __init__(self, place: StoragePath, nbytes: int, checksum: str) -> None:
        self._label, self._nbytes = place.label, nbytes
        try:
            self._file = place.open()
        except FileNotFoundError:
            raise self._damaged("is missing") from None
        with closed_on_error(self):
            self._sums = self._read_sums(checksum)

    def _read_sums(self, checksum: str) -> HostRows:
        blocks = -(-self._nbytes // BLOCK_BYTES)
        expected = self._nbytes + blocks * _SUM_BYTES
        if (size := self._file.size()) != expected:
            raise self._damaged(f"has {size:,} bytes, but was saved with {expected:,}")
        sums = np.empty(blocks, "<u8")
        read_into(self._file, self._nbytes, sums, self._label)
        if xxh3_64_hexdigest(sums.data) != checksum:
            raise self._damaged("is damaged, or is not the file that was saved under that name")
        return sums

    def read(self, start: int, stop: int) -> HostRows:
        first, last = start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)
        offset = first * BLOCK_BYTES
        data = np.empty(min(last * BLOCK_BYTES, self._nbytes) - offset, np.uint8)
        read_into(self._file, offset, data, self._label)
        for block, expected in enumerate(self._sums[first:last].tolist()):
            at = block * BLOCK_BYTES
            if xxh3_64_intdigest(data.data[at : at + BLOCK_BYTES]) != expected:
                raise self._damaged(f"is damaged in the block at byte {offset + at:,}")
        return data[start - offset : stop - offset]

    def close(self) -> None:
        self._file.close()

    def _damaged(self, fault: str) -> DamagedData:
        return DamagedData(f"{self._label} {fault}; copy it again, or use another checkpoint")
