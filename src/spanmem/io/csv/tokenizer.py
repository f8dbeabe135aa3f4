"""Splits CSV into rows and fields, and finds the kinds of values in each column.

Arrow's reader does not say where a row lay, takes a quote that is never closed for a long value,
and can lose a byte at the edge of its own blocks.
"""

import numpy as np
import numpy.typing as npt

from spanmem.device.kernels.intrinsics import kernel
from spanmem.io.text.value_kinds import NUMBER, TEMPORAL, WORD, kind_of

# The errors that `split_rows` returns.
WRONG_COUNT = 1
NOT_CLOSED = 2
AFTER_QUOTE = 3  # Text follows a closing quote.
EMPTY_ROW = 4

_LF, _CR, _TAB, _SPACE, _HASH = b"\n\r\t #"

Bytes = npt.NDArray[np.uint8]
Int32s = npt.NDArray[np.int32]
Int64s = npt.NDArray[np.int64]


@kernel
def split_rows(
    data: Bytes,
    stop: int,
    final: bool,
    separator: int,
    quote: int,
    padded: bool,
    width: int,
    min_fields: int,
    keeps_empty: bool,
    refuses_empty: bool,
    out: Bytes,
    offsets: Int32s,
    valid: npt.NDArray[np.bool_],
    row_lines: Int32s,
) -> tuple[int, int, int, int, int]:
    """Split the whole rows that begin before ``stop``, as far as ``row_lines`` has room.

    ``out``, ``offsets`` and ``valid`` become one Arrow string array of all fields, row by row.
    ``quote`` is -1 for none, and ``padded`` drops the spaces before each field. A row needs
    ``min_fields`` fields, and any after the first ``width`` must be empty.

    Returns the bytes and the lines taken, the rows made, an error or 0, and the number of fields in
    the row that has the error.
    """
    size = len(data)
    taken = lines = rows = 0
    offsets[0] = 0
    while taken < min(stop, size) and rows < len(row_lines):
        at = taken
        cell = rows * width
        out_end = offsets[cell]
        inner_lines = fields = error = 0
        is_blank = True
        has_extra_values = False
        while True:  # Each turn copies one field.
            field_start = out_end
            while padded and at < size and data[at] == _SPACE:
                at += 1
            has_value = at < size and data[at] == quote
            if has_value:
                error = NOT_CLOSED
                at += 1
                while at < size:
                    byte = data[at]
                    at += 1
                    if byte == quote:
                        # A doubled quote stands for itself, and a lone one ends the field.
                        if at == size or data[at] != quote:
                            error = 0
                            break
                        at += 1
                    elif byte == _LF or (byte == _CR and at < size and data[at] != _LF):
                        inner_lines += 1
                    out[out_end] = byte
                    out_end += 1
                while at < size and data[at] == _SPACE and separator != _SPACE:
                    at += 1
                if at < size and data[at] != separator and data[at] != _LF and data[at] != _CR:
                    return taken, lines, rows, AFTER_QUOTE, fields + 1
            else:
                while at < size:
                    byte = data[at]
                    if byte == separator or byte == _LF or byte == _CR:  # noqa: SIM109
                        break
                    has_value |= (byte != _SPACE) & (byte != _TAB)
                    out[out_end] = byte
                    at += 1
                    out_end += 1
            is_blank &= not has_value
            if fields < width:
                valid[cell + fields] = has_value or out_end > field_start
                offsets[cell + fields + 1] = out_end
            else:
                has_extra_values |= has_value or width == 1
            fields += 1
            if at == size or data[at] != separator:
                break
            at += 1
        if not final and (at == size or (at + 1 == size and data[at] == _CR)):
            break  # The row may go on in the next block.
        if error:
            return taken, lines, rows, error, fields

        # Keep the row, refuse it, or pass over it as an empty line or a comment.
        fits = fields >= min_fields and not has_extra_values
        if fits and (keeps_empty or not is_blank):
            for field in range(fields, width):
                valid[cell + field] = False
                offsets[cell + field + 1] = out_end
            row_lines[rows] = lines
            rows += 1
        elif fits and refuses_empty:
            return taken, lines, rows, EMPTY_ROW, fields
        elif not (is_blank or (fields == 1 and _is_comment(data, taken, at))):
            return taken, lines, rows, WRONG_COUNT, fields
        at += 2 if at + 1 < size and data[at] == _CR and data[at + 1] == _LF else 1
        taken = min(at, size)
        lines += inner_lines + 1
    return taken, lines, rows, 0, 0


@kernel
def _is_comment(data: Bytes, start: int, end: int) -> bool:
    """Return whether a line is a comment. "#123" is more likely a row that was cut short."""
    if data[start] != _HASH:
        return False
    if end - start == 1 or data[start + 1] == _HASH:
        return True
    has_space = False
    for at in range(start, end):
        has_space |= data[at] == _SPACE
    return has_space


@kernel
def classify_fields(
    text: int,
    offsets: Int32s,
    valid: npt.NDArray[np.bool_],
    positions: Int64s,
    kinds: Int64s,
    typed: Int64s,
    words: Int64s,
) -> list[tuple[int, int]]:
    """Add the fields that `split_rows` made at the address ``text`` to their columns' totals.

    Field f of a row counts at ``positions[f]``: in ``kinds``, and in the number of ``typed`` values
    (numbers and dates) or of ``words``. Returns (cell, kind) for each that added to ``kinds``.
    """
    firsts = []
    width = len(positions)
    for row in range((len(offsets) - 1) // width):
        for field in range(width):
            cell = row * width + field
            if not valid[cell]:
                continue
            kind = kind_of(text + offsets[cell], text + offsets[cell + 1])
            column = positions[field]
            typed[column] += kind & (NUMBER | TEMPORAL) != 0
            words[column] += kind & WORD
            if kind & ~kinds[column]:
                kinds[column] |= kind
                firsts.append((cell, kind))
    return firsts
