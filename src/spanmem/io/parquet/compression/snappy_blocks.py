"""Finds where a Snappy stream can be cut, so that a huge page is decompressed a piece at a time.

Snappy's writers compress each 64 KiB by itself, though the format does not make them. This is plain
Python, since it serves a rare case, and a GPU rank has no Numba loaded.
"""

_BLOCK_BYTES = 64 << 10
_MAX_SHORT_LITERAL = 60


def _sizes_of(tag: int) -> tuple[int, int]:
    """Return the stored size of the element that begins with a tag, and the size of its output.

    A long literal's length follows its tag. For that, return the size of its header, and 0.
    """
    kind, length = tag & 3, (tag >> 2) + 1
    if kind == 1:
        return 2, (tag >> 2 & 7) + 4
    if kind:
        return (3 if kind == 2 else 5), length
    if length <= _MAX_SHORT_LITERAL:
        return 1 + length, length
    return 1 + length - _MAX_SHORT_LITERAL, 0


_STORED_BYTES, _OUTPUT_BYTES = zip(*map(_sizes_of, range(256)), strict=True)


def whole_blocks(elements: bytes, remaining_bytes: int, max_bytes: int) -> tuple[int, int]:
    """Find the first ``elements`` that make whole blocks, or else all of the remaining output.

    Return their stored size, and the size of their output, which is at most ``max_bytes``.
    """
    found = 0, 0
    at = made = 0
    while made < remaining_bytes:
        block_end = min((made // _BLOCK_BYTES + 1) * _BLOCK_BYTES, remaining_bytes)
        try:
            at, made = _skip_to(block_end, elements, at, made)
        except IndexError:
            break
        if at > len(elements) or made > min(remaining_bytes, max_bytes):
            break
        if made % _BLOCK_BYTES == 0 or made == remaining_bytes:
            found = at, made
    return found


def _skip_to(end: int, elements: bytes, at: int, made: int) -> tuple[int, int]:
    """Skip elements until their output reaches ``end``. Return both positions after them."""
    while made < end:
        tag = elements[at]
        stored_bytes, length = _STORED_BYTES[tag], _OUTPUT_BYTES[tag]
        if not length:
            length = int.from_bytes(elements[at + 1 : at + stored_bytes], "little") + 1
            stored_bytes += length
        at += stored_bytes
        made += length
    return at, made
