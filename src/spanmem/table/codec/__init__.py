"""Compresses pieces, strip by strip: frame of reference and bit packing.

Values of every type are taken as signed integers of their width. A strip's frame is its least
value, and the bits that reach from there to its greatest. Nulls are left out of the frame, so only
what lies under them may change. `Pieces` gives the format, and `concat_pieces` reads it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spanmem.memory.block import ALIGNMENT
from spanmem.memory.buffer import Buffer
from spanmem.memory.manager import Manager
from spanmem.memory.work import Work, perform
from spanmem.table.codec.spans import Flags, Spans
from spanmem.table.copies import copier
from spanmem.table.form import Ints
from spanmem.table.pieces import PLAIN, Pieces

NAME = "frames-1"
_MOST_BITS = 56  # so that a value lies within one word, wherever it starts in a byte
_WORTHWHILE = 0.75  # of the plain size, for a strip and for the whole
_SAMPLED_PIECES = 4
_SAMPLED_VALUES = 1024


def promising(memory: Manager, pieces: Pieces) -> Flags | None:
    """The strips that a sample says are worth compressing, if the whole is. It waits for them."""

    def operation(work: Work) -> Flags | None:
        sampled = np.zeros_like(pieces.values, bool)
        sampled[:: -(-len(sampled) // _SAMPLED_PIECES)] = True
        bits, _ = _frames(work, pieces, _addresses(work, pieces), sampled, _SAMPLED_VALUES)
        return bits != PLAIN if _pays(pieces, replace(pieces, bits=bits)) else None

    return perform(memory, operation)


def compress(memory: Manager, pieces: Pieces, strips: Flags, cuts: Sequence[int]) -> Pieces | None:
    """Plain pieces of equal widths again, with one frame for each of ``strips`` where that pays.

    Buffer i takes the pieces ``cuts[i:i + 2]``. Gives None where the whole does not pay. On a GPU
    this waits for the frames, and returns while the values are being packed.
    """

    def operation(work: Work) -> Pieces | None:
        sources = _addresses(work, pieces)
        bits, bases = _frames(work, pieces, sources, strips)
        coded = replace(pieces, bits=bits, bases=bases)
        if not _pays(pieces, coded):
            return None
        offsets, sizes = coded.layout
        bounds = np.append(0, ((np.maximum(sizes, 1) + (ALIGNMENT - 1)) & -ALIGNMENT).cumsum())
        block = work.allocate(int(bounds[-1]))
        targets = block.address + bounds[:-1, None] + offsets
        Spans(work, coded, (bits != PLAIN) & (coded.values > 0)).pack(sources, targets)
        kept = (bits == PLAIN) * pieces.values * pieces.widths
        copies = np.stack([sources, targets, kept, np.zeros_like(kept)], -1)[kept > 0]
        copier(work, len(copies), int(kept.sum()))(copies, False)
        parts, counts = work.publish_parts(block, bounds[list(cuts)].tolist()), np.diff(cuts)
        buffers: list[Buffer] = []
        for part, count in zip(parts, counts.tolist(), strict=True):
            buffers += [part] * count if part else []
        starts = bounds[:-1] - bounds[list(cuts[:-1])].repeat(counts)
        return replace(coded, buffers=buffers, starts=starts)

    with memory.recorder.phase("compress"):
        return perform(memory, operation)


def _addresses(work: Work, pieces: Pieces) -> Ints:
    bases = np.array([work.read(buffer) for buffer in pieces.buffers]) + pieces.starts
    found: Ints = (bases[:, None] + pieces.layout[0]) * (pieces.widths > 0)
    return found


def _pays(plain: Pieces, coded: Pieces) -> bool:
    return bool(coded.layout[1].sum() <= _WORTHWHILE * plain.layout[1].sum())


def _frames(
    work: Work, pieces: Pieces, sources: Ints, chosen: Flags, most_values: int | None = None
) -> tuple[Ints, Ints]:
    """Each strip's bits and base. Those that are not chosen, or do not pay, stay plain."""
    form = pieces.form
    bits, bases = np.full(len(form.widths), PLAIN), np.zeros(len(form.widths), np.int64)
    spans = Spans(work, pieces, chosen & (pieces.values > 0))
    masks = sources[:, form.masks] * (form.masks >= 0)
    for strip, least, greatest in spans.measure(sources, masks, most_values):
        needed = max(greatest - least, 0).bit_length()
        if needed <= min(_WORTHWHILE * 8 * int(form.widths[strip]), _MOST_BITS):
            bits[strip], bases[strip] = needed, least if least <= greatest else 0
    return bits, bases
