"""Parses page headers on a CPU, as headers.cuh does. The field ids are those of parquet.thrift."""

from spanmem.device.kernels.arguments import Record
from spanmem.device.kernels.intrinsics import inlined, kernel, load_u8
from spanmem.io.parquet.decoder.kernels.cpu_integers import read_varint, read_zigzag
from spanmem.io.parquet.enums import RLE

_STOP, _TRUE, _FALSE, _I8, _I16, _I64, _DOUBLE, _BINARY, _STRUCT = 0, 1, 2, 3, 4, 6, 7, 8, 12
_V1, _DICTIONARY, _V2 = 5, 7, 8


@kernel
def parse_header(at: int, end: int, header: Record) -> int:
    """Fill a header in. Return the address after it, or one beyond ``end`` if it is malformed."""
    header.kind = header.stored_bytes = header.plain_bytes = -1
    header.checksum = header.values = header.encoding = -1
    header.definition_encoding = header.repetition_encoding = RLE
    header.definition_bytes = header.repetition_bytes = 0
    header.is_compressed = 1
    depth = outer_id = inner_id = 0
    while depth >= 0:
        if at >= end:
            return end + 1
        step, type = load_u8(at) >> 4, load_u8(at) & 15
        at += 1
        if type == _STOP:
            depth -= 1
            continue
        field_id = (inner_id if depth else outer_id) + step
        if step == 0:
            field_id, at = read_zigzag(at, end)
        if depth == 0:
            outer_id, inner_id = field_id, 0
        elif depth == 1:
            inner_id = field_id
        if type == _STRUCT:
            depth += 1
            continue
        value, at = _read_value(at, end, type)
        if depth < 2:
            _keep_field(header, outer_id if depth else 0, field_id, value)
    return at


@inlined
def _read_value(at: int, end: int, type: int) -> tuple[int, int]:
    """Return a number or a boolean, or 0 for what is only skipped, and the address after it."""
    if _I16 <= type <= _I64:
        return read_zigzag(at, end)
    if type == _BINARY:
        length, at = read_varint(at, end)
        return 0, (at + length if 0 <= length <= end - at else end + 1)
    if type in (_I8, _DOUBLE):
        return 0, at + (1 if type == _I8 else 8)
    return int(type == _TRUE), (at if type <= _FALSE else end + 1)


@inlined
def _keep_field(header: Record, outer_id: int, field_id: int, value: int) -> None:
    """Keep a field of the header, or of the struct in it whose id is ``outer_id``."""
    if outer_id == 0:
        if field_id == 1:
            header.kind = value
        elif field_id == 2:
            header.plain_bytes = value
        elif field_id == 3:
            header.stored_bytes = value
        elif field_id == 4:
            header.checksum = value & 0xFFFF_FFFF
    elif outer_id in (_V1, _DICTIONARY):
        if field_id == 1:
            header.values = value
        elif field_id == 2:
            header.encoding = value
        elif field_id == 3 and outer_id == _V1:
            header.definition_encoding = value
        elif field_id == 4 and outer_id == _V1:
            header.repetition_encoding = value
    elif outer_id == _V2:
        if field_id == 1:
            header.values = value
        elif field_id == 4:
            header.encoding = value
        elif field_id == 5:
            header.definition_bytes = value
        elif field_id == 6:
            header.repetition_bytes = value
        elif field_id == 7:
            header.is_compressed = value
