"""Reads the bytes of a Parquet footer, whose checksum tells one written file from every other."""

import secrets

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

TRAILER_BYTES = 8  # the footer's length, and the magic number
_TAIL_BYTES = 64 << 10  # which holds most footers, so that one request is enough


def new_file_id() -> dict[str, str]:
    """Return key-value metadata that makes a footer unlike that of any other file."""
    return {"spanmem.file_id": secrets.token_hex(8)}


def read_footer_bytes(source: pa.NativeFile) -> bytes:
    """Return the end of a Parquet file, from the start of its footer, in one or two requests."""
    size = source.size()
    length = min(size, _TAIL_BYTES)
    tail: bytes = source.read_at(length, size - length)
    if not tail.endswith((b"PAR1", b"PARE")):
        raise pa.ArrowInvalid("it does not end with Parquet's magic bytes")
    length = int.from_bytes(tail[-TRAILER_BYTES:-4], "little") + TRAILER_BYTES
    if length > size:
        raise pa.ArrowInvalid("its footer would be longer than the file")
    if length > len(tail):
        tail = source.read_at(length - len(tail), size - length) + tail
    return tail[-length:]


def with_trailer(message: bytes) -> bytes:
    """Make the bytes of a footer from its Thrift message."""
    return message + len(message).to_bytes(4, "little") + b"PAR1"


def footer_checksum(footer_bytes: bytes) -> str:
    """Return the checksum by which a manifest identifies a file."""
    return xxh3_64_hexdigest(footer_bytes)
