"""Compresses pieces, strip by strip: frame of reference and bit packing.

Values of every type are taken as signed integers of their width. A strip's frame is its least
value, and the bits that reach from there to its greatest. Nulls are left out of the frame, so only
what lies under them may change. `PackedPieces` gives the format, and `concat_pieces` reads it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spanmem.memory.block import ALIGNMENT
from spanmem.memory.buffer import Buffer
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work, run_operator
from spanmem.table.kernels.codec.segments import CodecSegments, Flags
from spanmem.table.kernels.copies import copier
from spanmem.table.layout import Ints
from spanmem.table.pieces import PLAIN, PackedPieces

NAME = "frames-1"
_MOST_BITS = 56  # so that a value lies within one word, wherever it starts in a byte
_WORTHWHILE = 0.75  # of the plain size, for a strip and for the whole
_SAMPLED_PIECES = 4
_SAMPLED_VALUES = 1024


def compressible_buffers(runtime: Runtime, pieces: PackedPieces) -> Flags | None:
    """The strips that a sample says are worth compressing, if the whole is. It waits for them."""

    def operation(work: Work) -> Flags | None:
        sampled = np.zeros_like(pieces.values, bool)
        sampled[:: -(-len(sampled) // _SAMPLED_PIECES)] = True
        bits, _ = _frames(work, pieces, _addresses(work, pieces), sampled, _SAMPLED_VALUES)
        return bits != PLAIN if _pays(pieces, replace(pieces, bits=bits)) else None

    return run_operator(runtime, operation)


def compress(
    runtime: Runtime, pieces: PackedPieces, strips: Flags, cuts: Sequence[int]
) -> PackedPieces | None:
    """Plain pieces of equal widths again, with one frame for each of ``strips`` where that pays.

    Buffer i takes the pieces ``cuts[i:i + 2]``. Gives None where the whole does not pay. On a GPU
    this waits for the frames, and returns while the values are being packed.
    """

    def operation(work: Work) -> PackedPieces | None:
        sources = _addresses(work, pieces)
        bits, bases = _frames(work, pieces, sources, strips)
        coded = replace(pieces, bits=bits, bases=bases)
        if not _pays(pieces, coded):
            return None
        offsets, sizes = coded.offsets_and_sizes
        bounds = np.append(0, ((np.maximum(sizes, 1) + (ALIGNMENT - 1)) & -ALIGNMENT).cumsum())
        block = work.allocate(int(bounds[-1]))
        targets = block.address + bounds[:-1, None] + offsets
        CodecSegments(work, coded, (bits != PLAIN) & (coded.values > 0)).pack(sources, targets)
        kept = (bits == PLAIN) * pieces.values * pieces.widths
        copies = np.stack([sources, targets, kept, np.zeros_like(kept)], -1)[kept > 0]
        copier(work, len(copies), int(kept.sum()))(copies, False)
        parts, counts = work.make_parts_spillable(block, bounds[list(cuts)].tolist()), np.diff(cuts)
        buffers: list[Buffer] = []
        for part, count in zip(parts, counts.tolist(), strict=True):
            buffers += [part] * count if part else []
        starts = bounds[:-1] - bounds[list(cuts[:-1])].repeat(counts)
        return replace(coded, buffers=buffers, starts=starts)

    with runtime.recorder.phase("compress"):
        return run_operator(runtime, operation)


def _addresses(work: Work, pieces: PackedPieces) -> Ints:
    bases = np.array([work.read(buffer) for buffer in pieces.buffers]) + pieces.starts
    found: Ints = (bases[:, None] + pieces.offsets_and_sizes[0]) * (pieces.widths > 0)
    return found


def _pays(plain: PackedPieces, coded: PackedPieces) -> bool:
    return bool(coded.offsets_and_sizes[1].sum() <= _WORTHWHILE * plain.offsets_and_sizes[1].sum())


def _frames(
    work: Work, pieces: PackedPieces, sources: Ints, chosen: Flags, most_values: int | None = None
) -> tuple[Ints, Ints]:
    """Each strip's bits and base. Those that are not chosen, or do not pay, stay plain."""
    form = pieces.physical_layout
    bits, bases = np.full(len(form.widths), PLAIN), np.zeros(len(form.widths), np.int64)
    spans = CodecSegments(work, pieces, chosen & (pieces.values > 0))
    masks = sources[:, form.masks] * (form.masks >= 0)
    for strip, least, greatest in spans.measure(sources, masks, most_values):
        needed = max(greatest - least, 0).bit_length()
        if needed <= min(_WORTHWHILE * 8 * int(form.widths[strip]), _MOST_BITS):
            bits[strip], bases[strip] = needed, least if least <= greatest else 0
    return bits, bases
