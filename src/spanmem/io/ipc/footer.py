"""Reads the schema of an Arrow IPC file or stream, and checks that no batch is lost.

Arrow believes a file's footer, and takes the end of a stream's bytes for the end of its rows.
"""

import pickle
import struct
from itertools import pairwise

import pyarrow as pa

from spanmem.io.filesystems.paths import InputFile, reporting_damage

KIND = "Arrow IPC"
FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = b"\xff\xff\xff\xff"
_END_OF_STREAM = STREAM_MAGIC + bytes(4)
_TRAILER_BYTES = 4 + len(FILE_MAGIC)
_REQUEST_BYTES = 64 << 10
_MAX_GAP_BYTES = 64  # for padding, or the end-of-stream marker; any batch is larger
_BLOCK = struct.Struct("<qi4xq")  # a message's offset, its metadata's length and its body's
_DICTIONARIES, _RECORD_BATCHES = 2, 3  # the numbers of the footer's fields


def read_schema(file: InputFile) -> tuple[pa.Schema, int | None]:
    """Return a file's schema and its number of batches, which is None for a stream."""
    with reporting_damage(file.label, KIND), file.open() as source:
        length = min(file.size, _REQUEST_BYTES)
        head = source.read_at(length, 0)
        tail = head if length == file.size else source.read_at(length, file.size - length)
        try:
            if head.startswith(FILE_MAGIC):
                return _read_file_schema(source, head, tail)
            return _read_stream_schema(source, head, tail), None
        except (struct.error, UnicodeDecodeError):
            raise pa.ArrowInvalid("its metadata is malformed") from None


def _read_stream_schema(source: pa.NativeFile, head: bytes, tail: bytes) -> pa.Schema:
    """Return a stream's schema, given its first and last bytes. Raise unless it was closed."""
    if not head.startswith(STREAM_MAGIC):
        raise pa.ArrowInvalid("it begins like neither a file nor a stream")
    if not tail.endswith(_END_OF_STREAM):
        raise pa.ArrowInvalid("it lacks the end-of-stream marker that closing its writer adds")
    return _first_message(source, head, 0)[0]


def _read_file_schema(source: pa.NativeFile, head: bytes, tail: bytes) -> tuple[pa.Schema, int]:
    """Return a file's schema and number of batches. Raise if its footer leaves any out."""
    length = int.from_bytes(tail[-_TRAILER_BYTES:][:4], "little") + _TRAILER_BYTES
    if not tail.endswith(FILE_MAGIC) or length > source.size():
        raise pa.ArrowInvalid("it does not end with a footer")
    footer_start = source.size() - length
    footer = tail[-length:] if length <= len(tail) else source.read_at(length, footer_start)
    reader = pa.ipc.open_file(pa.py_buffer(FILE_MAGIC + bytes(2) + footer))
    schema = _with_decoded_names(reader.schema)

    # The file holds a stream, which begins with the schema too. Some writers leave that unframed.
    extents = _extents(footer, _DICTIONARIES) + _extents(footer, _RECORD_BATCHES)
    start = len(head) - len(head[len(FILE_MAGIC) :].lstrip(b"\0"))
    if head.startswith(STREAM_MAGIC, start):
        first, end = _first_message(source, head, start)
        if list(first) != list(schema) or first.metadata != schema.metadata:
            raise pa.ArrowInvalid("its footer has another schema than its start")
        extents.append((start, end))
    extents.append((footer_start, footer_start))
    for (_, end), (following, _) in pairwise(sorted(extents)):
        if not 0 <= following - end <= _MAX_GAP_BYTES:
            raise pa.ArrowInvalid("its footer does not list the batches that it holds")
    return schema, reader.num_record_batches


def _first_message(source: pa.NativeFile, head: bytes, start: int) -> tuple[pa.Schema, int]:
    """Return the schema with which a stream begins, and the offset after it."""
    end = start + 8 + struct.unpack_from("<I", head, start + 4)[0]
    if end > source.size():
        raise pa.ArrowInvalid("its schema would be longer than the file")
    message = head[start:end] if end <= len(head) else source.read_at(end - start, start)
    return _with_decoded_names(pa.ipc.open_stream(pa.py_buffer(message)).schema), end


def _with_decoded_names(schema: pa.Schema) -> pa.Schema:
    """Raise UnicodeDecodeError now, and not wherever a name is first used."""
    pickle.dumps(schema)  # which decodes every name and zone, at any depth
    return schema


def _extents(footer: bytes, number: int) -> list[tuple[int, int]]:
    """Return where the messages in one of a footer's lists begin and end. It is a FlatBuffer."""

    def read(layout: str, at: int) -> int:
        return int(struct.unpack_from(layout, footer, at)[0])

    table = read("<I", 0)
    vtable = table - read("<i", table)
    slot = 4 + 2 * number
    offset = read("<H", vtable + slot) if slot < read("<H", vtable) else 0
    if not offset:
        return []
    vector = table + offset + read("<I", table + offset)
    count = read("<I", vector)
    blocks = _BLOCK.iter_unpack(footer[vector + 4 :][: _BLOCK.size * count])
    return [(start, start + metadata + body) for start, metadata, body in blocks]
