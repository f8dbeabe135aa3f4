"""The kernel behind reader.py."""

from spanmem.device.kernels.intrinsics import kernel, load_u8
from spanmem.io.parquet.pages.integers import signed, varint
from spanmem.io.parquet.thrift.reader import BINARY, I64, LIST, MAX_DEPTH, STEP_BITS, STRUCT
from spanmem.table.layout import Ints

_STOP, _TRUE, _FALSE, _BYTE, _I16, _DOUBLE, _SET = 0, 1, 2, 3, 4, 7, 10
_MAX_STEPS = 5
_IN_STRUCT = -1


@kernel
def walk(
    start: int,
    end: int,
    structs: int,
    paths: Ints,
    path_count: int,
    values: Ints,
    max_rows: int,
    outer: Ints,
    left: Ints,
    latest: Ints,
) -> tuple[int, int]:
    """Fill a row of ``values`` for each struct at the path ``structs``, where 0 is the root.

    Return their number, or -1 on damage, and the address after the message.

    The last three arguments are scratch space. For each struct or list that is open, they hold its
    path, its items that are left, and the id of the struct's latest field or the type of the list's
    items.
    """
    outer[0], left[0], latest[0] = 0, _IN_STRUCT, 0
    at, depth, rows = start, 0, int(structs == 0)
    while depth >= 0:
        if at >= end or depth + 1 == MAX_DEPTH:
            return -1, at
        if left[depth] == 0:
            depth -= 1
            continue

        # Find the next value's type and path.
        path, is_field = outer[depth], left[depth] == _IN_STRUCT
        if is_field:
            step, kind = load_u8(at) >> 4, load_u8(at) & 15
            at += 1
            if kind == _STOP:
                depth -= 1
                continue
            latest[depth] += step
            if step == 0:
                field_id, at = varint(at, end)
                latest[depth] = signed(field_id)
            has_room = 0 <= path < 1 << STEP_BITS * (_MAX_STEPS - 1) and 0 < latest[depth] < 256
            path = path << STEP_BITS | latest[depth] << 4 | kind if has_room else -1
        else:
            kind = latest[depth]
            left[depth] -= 1
            if kind == STRUCT and path == structs:
                rows += 1

        # Read it, or open it.
        value = 1
        if _I16 <= kind <= I64:
            value, at = varint(at, end)
            value = signed(value)
        elif kind == BINARY:
            length, at = varint(at, end)
            if not 0 <= length <= end - at:
                return -1, at
            value = at - start << 32 | length
            at += length
        elif kind == STRUCT:
            depth += 1
            outer[depth], left[depth], latest[depth] = path, _IN_STRUCT, 0
        elif LIST <= kind <= _SET and at < end:
            value, item_kind = load_u8(at) >> 4, load_u8(at) & 15
            at += 1
            if value == 15:
                value, at = varint(at, end)
            if value < 0:
                return -1, at
            depth += 1
            outer[depth], left[depth], latest[depth] = path, value, item_kind
        elif _TRUE <= kind <= _FALSE:
            at += 0 if is_field else 1
        elif kind == _BYTE:
            at += 1
        elif kind == _DOUBLE:
            at += 8
        else:
            return -1, at

        if is_field and 0 < rows <= max_rows:
            for column in range(path_count):
                if paths[column] == path:
                    values[(rows - 1) * path_count + column] = value
    return rows, at
