"""Where CSV's rows end, and whether they are well formed.

Arrow does not say where a row lay, takes a quote that is never closed for a long value, and can
lose a byte at the edge of its own blocks. So it is given whole, checked rows, as one block.
"""

import numpy as np
import numpy.typing as npt

from spanmem.device.pointers import kernel

WRONG_COUNT, NOT_CLOSED, AFTER_QUOTE = 1, 2, 3
_LF, _CR, _TAB, _SPACE, _HASH = b"\n\r\t #"

Bytes = npt.NDArray[np.uint8]


@kernel
def copy_rows(
    data: Bytes,
    out: Bytes,
    row_lines: npt.NDArray[np.int64],
    stop: int,
    final: bool,
    separator: int,
    quote: int,
    width: int,
    padded: bool,
    keeps_empty: bool,
) -> tuple[int, int, int, int, int, int]:
    """Copy the whole rows that begin before ``stop``, but for empty ones and comments.

    ``out`` needs a byte more than ``data``. ``row_lines`` gets the line of as many rows as it has
    room for. ``quote`` is -1 for none, and ``padded`` drops the spaces before each field.
    Gives the bytes and lines taken, the bytes and rows copied, a fault or 0, and its row's fields.
    """
    size, taken, lines, copied, rows = len(data), 0, 0, 0, 0
    while taken < min(stop, size):
        at, to, inner_lines, fields, blank, fault = taken, copied, 0, 1, True, 0
        while True:
            while padded and at < size and data[at] == _SPACE:
                at += 1
            if at < size and data[at] == quote:
                blank, closed = False, False
                out[to] = quote
                at, to = at + 1, to + 1
                while at < size:
                    byte = out[to] = data[at]
                    at, to = at + 1, to + 1
                    if byte == quote:
                        if at == size or data[at] != quote:
                            closed = True
                            break
                        out[to] = quote
                        at, to = at + 1, to + 1
                    elif byte == _LF or (byte == _CR and at < size and data[at] != _LF):
                        inner_lines += 1
                while at < size and data[at] == _SPACE and separator != _SPACE:
                    at += 1
                if not closed:
                    fault = NOT_CLOSED
                elif at < size and data[at] != separator and data[at] != _LF and data[at] != _CR:
                    return taken, lines, copied, rows, AFTER_QUOTE, fields
            else:
                while at < size:
                    byte = data[at]
                    if byte == separator or byte == _LF or byte == _CR:  # noqa: SIM109
                        break
                    blank &= (byte == _SPACE) | (byte == _TAB)
                    out[to] = byte
                    at, to = at + 1, to + 1
            if at == size or data[at] != separator:
                break
            out[to] = separator
            at, to, fields = at + 1, to + 1, fields + 1
        if not final and (at == size or (at + 1 == size and data[at] == _CR)):
            break
        if fault:
            return taken, lines, copied, rows, fault, fields
        if fields == width and (keeps_empty or not blank):
            out[to] = _LF
            if rows < len(row_lines):
                row_lines[rows] = lines
            copied, rows = to + 1, rows + 1
        elif not (blank or (data[taken] == _HASH and fields == 1)):
            return taken, lines, copied, rows, WRONG_COUNT, fields
        at += 2 if at + 1 < size and data[at] == _CR and data[at + 1] == _LF else 1
        taken, lines = min(at, size), lines + inner_lines + 1
    return taken, lines, copied, rows, 0, 0
