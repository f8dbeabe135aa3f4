"""Compresses pieces, one column buffer at a time, by frame of reference and bit packing.

Values of every type are taken as signed integers of their width. A column buffer's *frame* is its
least value, the base, and the number of bits that reach from there to its greatest. Nulls are left
out of the frame, so only what lies under them may change. `PackedPieces` gives the format,
`concat_pieces` reads it, and segments.py launches the kernels.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spanmem.memory.block import ALIGNMENT
from spanmem.memory.buffer import Buffer
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work, run_operator
from spanmem.table.kernels.codec.segments import CodecSegments, Flags
from spanmem.table.kernels.copies import copier, copy_table
from spanmem.table.layout import Ints
from spanmem.table.pieces import PLAIN, PackedPieces

NAME = "frames-1"
_MAX_BITS = 56  # so that a value lies within one word, wherever it starts in a byte
_WORTHWHILE = 0.75  # of the plain size, for a column buffer and for the whole
_SAMPLED_PIECES = 4
_SAMPLED_VALUES = 1024


def compressible_buffers(runtime: Runtime, pieces: PackedPieces) -> Flags | None:
    """Flag the column buffers that a sample says are worth compressing. This waits for the GPU.

    Gives None if the whole would not shrink enough.
    """

    def operation(work: Work) -> Flags | None:
        sampled = np.zeros_like(pieces.values, bool)
        step = -(-len(sampled) // _SAMPLED_PIECES)
        sampled[::step] = True
        bits, _ = _choose_frames(work, pieces, _addresses(work, pieces), sampled, _SAMPLED_VALUES)
        return bits != PLAIN if _pays(pieces, replace(pieces, bits=bits)) else None

    return run_operator(runtime, operation)


def compress(
    runtime: Runtime, pieces: PackedPieces, candidates: Flags, cuts: Sequence[int]
) -> PackedPieces | None:
    """Copy plain pieces of equal widths, compressing those of the ``candidates`` for which it pays.

    A column buffer has one frame for all pieces. Buffer i takes the pieces ``cuts[i:i + 2]``.
    Gives None where the whole does not pay. On a GPU this waits for the frames, and returns while
    the values are being packed.
    """

    def operation(work: Work) -> PackedPieces | None:
        sources = _addresses(work, pieces)
        bits, bases = _choose_frames(work, pieces, sources, candidates)
        compressed = replace(pieces, bits=bits, bases=bases)
        if not _pays(pieces, compressed):
            return None

        offsets, sizes = compressed.offsets_and_sizes
        aligned_sizes = (np.maximum(sizes, 1) + (ALIGNMENT - 1)) & -ALIGNMENT
        bounds = np.append(0, aligned_sizes.cumsum())
        block = work.allocate(int(bounds[-1]))
        targets = block.address + bounds[:-1, None] + offsets
        is_packed = (bits != PLAIN) & (compressed.values > 0)
        CodecSegments(work, compressed, is_packed).pack(sources, targets)
        plain_sizes = (bits == PLAIN) * pieces.values * pieces.widths
        copies = copy_table(sources, targets, plain_sizes)
        copy = copier(work, len(copies), int(plain_sizes.sum()))
        copy(copies, False)

        parts = work.make_parts_spillable(block, bounds[list(cuts)].tolist())
        piece_counts = np.diff(cuts)
        buffers: list[Buffer] = []
        for part, count in zip(parts, piece_counts.tolist(), strict=True):
            if part:
                buffers += [part] * count
        starts = bounds[:-1] - bounds[list(cuts[:-1])].repeat(piece_counts)
        return replace(compressed, buffers=buffers, starts=starts)

    with runtime.recorder.phase("compress"):
        return run_operator(runtime, operation)


def _addresses(work: Work, pieces: PackedPieces) -> Ints:
    """Return the address of each piece's column buffers; 0 for an absent mask."""
    piece_addresses = np.array([work.read(buffer) for buffer in pieces.buffers]) + pieces.starts
    offsets, _ = pieces.offsets_and_sizes
    addresses: Ints = (piece_addresses[:, None] + offsets) * (pieces.widths > 0)
    return addresses


def _pays(plain: PackedPieces, compressed: PackedPieces) -> bool:
    _, plain_sizes = plain.offsets_and_sizes
    _, compressed_sizes = compressed.offsets_and_sizes
    return bool(compressed_sizes.sum() <= _WORTHWHILE * plain_sizes.sum())


def _choose_frames(
    work: Work,
    pieces: PackedPieces,
    sources: Ints,
    candidates: Flags,
    max_values: int | None = None,
) -> tuple[Ints, Ints]:
    """Return each column buffer's bits and base. Where it does not pay, bits is PLAIN."""
    layout = pieces.physical_layout
    bits = np.full(len(layout.widths), PLAIN)
    bases = np.zeros(len(layout.widths), np.int64)
    segments = CodecSegments(work, pieces, candidates & (pieces.values > 0))
    masks = sources[:, layout.masks] * (layout.masks >= 0)
    for index, least, greatest in segments.measure(sources, masks, max_values):
        needed = max(greatest - least, 0).bit_length()
        if needed <= min(_WORTHWHILE * 8 * int(pieces.widths[index]), _MAX_BITS):
            bits[index] = needed
            bases[index] = least if least <= greatest else 0
    return bits, bases
