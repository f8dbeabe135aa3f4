"""Picks the same fields out of thousands of Thrift structs at once, with NumPy.

The structs are read in lockstep, as a GPU runs a warp. Each has a *lane* with a position of its
own. A step reads one field in all the lanes whose next field has the lowest id, so lanes that
differ in an optional field soon run together again.

Only what writers commonly use is read here. A lane that meets anything else, sound or not, fails,
and is left to `ThriftReader`. Where a lane does not fail, the two readers agree.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spanmem.io.parquet.thrift.reader import (
    ABSENT,
    BINARY,
    DOUBLE,
    FALSE,
    I16,
    I64,
    LENGTH_BITS,
    LIST,
    LONG_LIST,
    NOTHING,
    STOP,
    STRUCT,
    TRUE,
    FieldPath,
    Selection,
)

Positions = NDArray[np.int64]

FAILED = 1 << 40
"""The position of a lane that has failed, which lies beyond any message."""

_MAX_DEPTH = 8
_MAX_STEPS = 2000  # Structs that are alike take under 100. Lanes that diverge take one each.
_AT_STOP = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Structs:
    """The selected fields of many structs.

    ``values`` has a row for each field and a column for each struct, with the values that
    `ThriftReader` gives, or `ABSENT`. ``ends`` has the position after each struct, or `FAILED`.
    """

    values: NDArray[np.int64]
    ends: Positions


class BulkThriftReader:
    """Reads at many positions of one message at once. No position is out of bounds."""

    def __init__(self, message: bytes) -> None:
        self._size = len(message)
        # All positions beyond the end read this zero, which ends any struct, list or integer.
        self._bytes = np.frombuffer(message + b"\0", np.uint8)
        self._values: dict[str, NDArray[np.int64]] = {}
        self._steps = 0

    def find(self, byte: int) -> Positions:
        """Return every position at which the message has this byte."""
        return np.flatnonzero(self._bytes[:-1] == byte)

    def bytes_at(self, positions: Positions) -> NDArray[np.int64]:
        """Return the byte at each position."""
        return self._bytes.take(positions, mode="clip").astype(np.int64)

    def varints(self, positions: Positions) -> tuple[NDArray[np.int64], Positions]:
        """Return the unsigned integer of up to 63 bits at each position, and where it ends."""
        byte = self.bytes_at(positions)
        values = byte & 127
        goes_on = byte >> 7
        ends = positions + 1
        for shift in range(7, 63, 7):
            if not goes_on.any():
                return values, ends
            byte = self.bytes_at(ends) * goes_on
            values |= (byte & 127) << shift
            ends += goes_on
            goes_on = byte >> 7
        return values, np.where(goes_on, FAILED, ends)

    def structs(self, starts: Positions, fields: Mapping[str, FieldPath]) -> Structs:
        """Read the struct that begins at each of ``starts``."""
        values = np.full((len(fields), len(starts)), ABSENT, np.int64)
        self._values = dict(zip(fields, values, strict=True))
        self._steps = 0
        ends = self._value(STRUCT, Selection.of(fields), np.arange(len(starts)), starts, 0)
        return Structs(values, np.where(ends > self._size, FAILED, ends))

    def _value(
        self, kind: int, selection: Selection, lanes: Positions, positions: Positions, depth: int
    ) -> Positions:
        """Read a value of one type in some lanes, keep what is selected, and return the ends."""
        self._steps += 1
        values: NDArray[np.int64] | int = 1
        if depth == _MAX_DEPTH or self._steps > _MAX_STEPS:
            return np.full_like(positions, FAILED)
        if I16 <= kind <= I64:
            zigzag, ends = self.varints(positions)
            values = (zigzag >> 1) ^ -(zigzag & 1)
        elif kind == BINARY:
            lengths, starts = self.varints(positions)
            values = starts << LENGTH_BITS | lengths
            ends = starts + np.minimum(lengths, self._size)
        elif kind == STRUCT:
            ends = self._fields(selection, lanes, positions, depth)
        elif kind == LIST:
            values, ends = self._list(lanes, positions, depth)
        elif kind in (TRUE, FALSE):
            ends = positions
        elif kind == DOUBLE:
            ends = positions + 8
        else:
            return np.full_like(positions, FAILED)
        if selection.name:
            self._values[selection.name][lanes] = values
        return ends

    def _fields(
        self, selection: Selection, lanes: Positions, starts: Positions, depth: int
    ) -> Positions:
        """Read the fields of a struct in some lanes, and return the ends."""
        positions = starts.copy()
        previous_ids = np.zeros_like(positions)
        while len(positions):
            # A header has the distance from the previous id in its upper half, and the type below.
            headers = self.bytes_at(positions)
            upcoming = (previous_ids << 4) + headers
            upcoming[headers < 16] = _AT_STOP
            lowest = int(upcoming.min())
            if lowest == _AT_STOP:
                # Any other such header is followed by its id in full.
                return np.where(headers == STOP, positions + 1, FAILED)
            field_id, kind = divmod(lowest, 16)
            active = np.flatnonzero(upcoming == lowest)
            selected = selection.fields.get((field_id, kind), NOTHING)
            positions[active] = self._value(
                kind, selected, lanes[active], positions[active] + 1, depth + 1
            )
            previous_ids[active] = field_id
        return positions

    def _list(
        self, lanes: Positions, starts: Positions, depth: int
    ) -> tuple[NDArray[np.int64], Positions]:
        """Pass over a short list in some lanes, and return the extents and the ends."""
        headers = self.bytes_at(starts)
        lengths, kinds = headers >> 4, headers & 15
        positions = starts + 1
        extents = positions << LENGTH_BITS | lengths
        is_usual = (lengths < LONG_LIST) & (kinds != TRUE) & (kinds != FALSE)
        for kind in np.flatnonzero(np.bincount(kinds[is_usual])).tolist():
            own_lengths = lengths * (is_usual & (kinds == kind))
            for item in range(own_lengths.max()):
                active = np.flatnonzero(own_lengths > item)
                positions[active] = self._value(
                    kind, NOTHING, lanes[active], positions[active], depth + 1
                )
        return extents, np.where(is_usual, positions, FAILED)
