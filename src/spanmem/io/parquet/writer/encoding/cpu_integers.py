"""Parquet's encodings of integers, on a CPU: runs and bit-packing, and DELTA_BINARY_PACKED.

Each function takes the address to write at, and returns the address after what it wrote. It may
write a word beyond that. ``tile`` is scratch space, with one more word than `TILE_VALUES`.
"""

from spanmem.device.kernels.arguments import Record
from spanmem.device.kernels.intrinsics import (
    inlined,
    kernel,
    leading_zeros,
    load_u8,
    store_i8,
    store_i32,
    store_i64,
)
from spanmem.io.parquet.writer.encoding.cpu_values import load_numbers, load_tile
from spanmem.io.parquet.writer.encoding.structs import (
    MAX_DELTA_BITS,
    MAX_TILE_RUNS,
    NONE,
    TILE_VALUES,
    Words,
)

_DELTA_BLOCK_VALUES = 128
_MINIBLOCKS = 4
_MINIBLOCK_VALUES = _DELTA_BLOCK_VALUES // _MINIBLOCKS


@inlined
def _zigzag(value: int) -> int:
    return value << 1 ^ value >> 63


@inlined
def _bit_length(word: int) -> int:
    bits: int = 64 - leading_zeros(word)
    return bits


@inlined
def put_varint(at: int, value: int) -> int:
    """Write a word as an unsigned varint."""
    while value >> 7:
        store_i8(at, value | 128)
        at += 1
        value = value >> 7 & (1 << 57) - 1
    store_i8(at, value)
    return at + 1


@kernel
def _put_packed(at: int, words: Words, count: int, bits: int) -> int:
    """Bit-pack words of up to 28 bits. ``count`` is a multiple of eight."""
    if bits <= 8:
        for first in range(0, count, 8):
            group = 0
            for i in range(8):
                group |= words[first + i] << i * bits
            store_i64(at, group)
            at += bits
        return at
    pending = pending_bits = 0
    for i in range(0, count, 2):
        pair = words[i] | words[i + 1] << bits
        pending |= pair << pending_bits  # A pair has at most 56 bits, and at most 7 are pending.
        store_i64(at, pending)
        pending_bits += 2 * bits
        at += pending_bits >> 3
        pending >>= pending_bits & -8
        pending_bits &= 7
    return at


@inlined
def _put_repeated_run(at: int, count: int, value: int, bits: int) -> int:
    at = put_varint(at, count << 1)
    store_i64(at, value)
    return at + (bits + 7) // 8


@inlined
def _has_long_runs(tile: Words, count: int, bits: int) -> bool:
    """Say whether a tile is better as a repeated run for each change of value, than bit-packed."""
    run_count = 1
    for i in range(count - 1):
        run_count += tile[i] != tile[i + 1]
    run_bytes, packed_bytes = 2 + (bits + 7) // 8, count * bits // 8
    is_much_smaller = run_count <= MAX_TILE_RUNS and 2 * run_count * run_bytes <= packed_bytes
    return run_count == 1 or is_much_smaller


@kernel
def _put_runs(at: int, tile: Words, count: int, bits: int) -> int:
    """Write a tile in the hybrid encoding."""
    if _has_long_runs(tile, count, bits):
        start = 0
        for end in range(1, count + 1):
            if end == count or tile[end] != tile[start]:
                at = _put_repeated_run(at, end - start, tile[start], bits)
                start = end
        return at
    groups = (count + 7) // 8
    for i in range(count, 8 * groups):
        tile[i] = 0
    return _put_packed(put_varint(at, groups << 1 | 1), tile, 8 * groups, bits)


@kernel
def put_levels(at: int, page: Record, levels: int, max_level: int, tile: Words) -> int:
    """Write a data page's levels of one kind. Without ``levels``, all are ``max_level``."""
    if not max_level:
        return at
    bits, level_count, end = _bit_length(max_level), page.level_count, at + 4
    if levels:
        for first in range(0, level_count, TILE_VALUES):
            count = min(level_count - first, TILE_VALUES)
            source = levels + page.first_level + first
            for i in range(count):
                tile[i] = load_u8(source + i)
            end = _put_runs(end, tile, count, bits)
    else:
        end = _put_repeated_run(end, level_count, max_level, bits)
    store_i32(at, end - at - 4)
    return end


@kernel
def put_codes(chunk: Record, page: Record, at: int, tile: Words) -> int:
    store_i8(at, chunk.code_bits)
    at += 1
    for first in range(0, page.value_count, TILE_VALUES):
        count = load_tile(chunk.codes, 4, True, page, first, tile)
        at = _put_runs(at, tile, count, chunk.code_bits)
    return at


@kernel
def _load_deltas(chunk: Record, page: Record, first: int, previous: int, tile: Words) -> int:
    """Load the deltas of the values from ``first`` on, and return the last value."""
    count = load_numbers(chunk, page, first, tile[1:])
    last: int = tile[count]
    tile[0] = previous
    for i in range(count):
        tile[i] = tile[i + 1] - tile[i]
    return last


@inlined
def _subtract_least(deltas: Words, count: int) -> int:
    """Subtract a block's least delta from the others, fill it up with zeros, and return that."""
    least: int = deltas[0]
    for i in range(count):
        least = min(least, deltas[i])
    for i in range(count):
        deltas[i] = deltas[i] - least
    for i in range(count, _DELTA_BLOCK_VALUES):
        deltas[i] = 0
    return least


@inlined
def _miniblock_bits(deltas: Words) -> int:
    used_bits = 0
    for i in range(_MINIBLOCK_VALUES):
        used_bits |= deltas[i]
    return _bit_length(used_bits)


@kernel
def measure_deltas(chunk: Record, page: Record, tile: Words) -> int:
    """Return the bytes of a page's blocks of deltas, or `NONE` if some are too wide.

    This also counts the page's ``zero_deltas``.
    """
    nbytes = 0
    load_numbers(chunk, page, 0, tile)
    previous = tile[0]
    for first in range(1, page.value_count, TILE_VALUES):
        count = min(page.value_count - first, TILE_VALUES)
        previous = _load_deltas(chunk, page, first, previous, tile)
        magnitudes = zero_deltas = 0
        for i in range(count):
            magnitudes |= _zigzag(tile[i])
            zero_deltas += tile[i] == 0
        page.zero_deltas += zero_deltas
        if _bit_length(magnitudes) > MAX_DELTA_BITS + 1:
            return NONE
        for block in range(0, count, _DELTA_BLOCK_VALUES):
            least = _subtract_least(tile[block:], min(count - block, _DELTA_BLOCK_VALUES))
            nbytes += (_bit_length(_zigzag(least) | 1) + 6) // 7 + _MINIBLOCKS
            for miniblock in range(block, block + _DELTA_BLOCK_VALUES, _MINIBLOCK_VALUES):
                bits = _miniblock_bits(tile[miniblock:])
                if bits > MAX_DELTA_BITS:
                    return NONE
                nbytes += _MINIBLOCK_VALUES // 8 * bits
    return nbytes


@kernel
def put_deltas(chunk: Record, page: Record, at: int, tile: Words) -> int:
    previous = tile[0] if load_numbers(chunk, page, 0, tile) else 0
    spare_bits = 64 - 8 * chunk.size
    at = put_varint(at, _DELTA_BLOCK_VALUES)
    at = put_varint(at, _MINIBLOCKS)
    at = put_varint(at, page.value_count)
    at = put_varint(at, _zigzag(previous << spare_bits >> spare_bits))
    for first in range(1, page.value_count, TILE_VALUES):
        count = min(page.value_count - first, TILE_VALUES)
        previous = _load_deltas(chunk, page, first, previous, tile)
        # A block is its least delta, a byte for each miniblock's width, and then the miniblocks.
        for block in range(0, count, _DELTA_BLOCK_VALUES):
            least = _subtract_least(tile[block:], min(count - block, _DELTA_BLOCK_VALUES))
            widths = put_varint(at, _zigzag(least))
            at = widths + _MINIBLOCKS
            for miniblock in range(_MINIBLOCKS):
                deltas = tile[block + miniblock * _MINIBLOCK_VALUES :]
                bits = _miniblock_bits(deltas)
                store_i8(widths + miniblock, bits)
                at = _put_packed(at, deltas, _MINIBLOCK_VALUES, bits)
    return at
