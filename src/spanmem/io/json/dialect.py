"""Tokenizes, observes and parses one file of JSON Lines, for the shared passes over text."""

import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from spanmem.io.json import inference, tokenizer
from spanmem.io.json.inference import JsonObservations, JsonTypeConflict
from spanmem.io.json.key_paths import JsonBlock, KeySelection
from spanmem.io.json.parser import JsonParser
from spanmem.io.text.dialect import TextParseError
from spanmem.io.text.text_file import DECODING_REMEDY

ONE_OBJECT_A_LINE = "JSON Lines has one whole object on each line"


@dataclass(frozen=True)
class JsonDialect:
    """The `TextDialect` of the file called ``label``, whose text begins at byte ``start``.

    The user has given the types of the columns ``typed``. Those of ``untyped`` are to be found.
    """

    label: str
    start: int
    typed: frozenset[str]
    untyped: KeySelection
    line = 0

    def tokenize(self, data: bytes, stop: int, final: bool, max_cells: int) -> JsonBlock:
        end = _end_of_whole_lines(data, stop, final)
        first_line_bytes = data.find(b"\n", 0, end) + 1 or end
        # A token takes at least a byte, so the first line always fits.
        capacity = max(min(max_cells, end), first_line_bytes)
        text, keys = np.empty((2, end), np.uint8)
        text_offsets, key_offsets, kinds, parents, token_lines = np.empty(
            (5, capacity + 1), np.int32
        )
        start = pa.py_buffer(data).address
        taken, lines, count, error = tokenizer.tokenize(
            start=start,
            end=start + end,
            text=text.ctypes.data,
            text_offsets=text_offsets,
            keys=keys.ctypes.data,
            key_offsets=key_offsets,
            kinds=kinds[:capacity],
            parents=parents,
            lines=token_lines,
        )
        if error:
            line = data[taken:end].partition(b"\n")[0]
            raise TextParseError(lines, _describe_error(error, line))
        return JsonBlock(
            nbytes=taken,
            lines=lines,
            cells=count,
            texts=pa.StringArray.from_buffers(count, *map(pa.py_buffer, (text_offsets, text))),
            keys=pa.StringArray.from_buffers(count, *map(pa.py_buffer, (key_offsets, keys))),
            kinds=kinds[:count],
            parents=parents[:count],
            token_lines=token_lines[:count],
            max_cells=max_cells,
        )

    def observe(
        self, block: JsonBlock, observations: JsonObservations | None
    ) -> tuple[int, JsonObservations | None]:
        if not len(block.kinds):
            return 0, observations
        return inference.observe(block, self.label, self.untyped, observations)

    def merge(self, observations: JsonObservations, later: JsonObservations) -> JsonObservations:
        try:
            observations.add(later)
        except JsonTypeConflict as conflict:
            raise TextParseError(0, str(conflict)) from None
        return observations

    def parser(self, schema: pa.Schema) -> JsonParser:
        return JsonParser(schema, self.typed)


def _end_of_whole_lines(data: bytes, stop: int, final: bool) -> int:
    """Return the offset at which the last whole line that begins before ``stop`` ends."""
    line_end = data.find(b"\n", stop - 1)
    if line_end >= 0:
        return line_end + 1
    return len(data) if final else data.rfind(b"\n") + 1


def _describe_error(error: int, line: bytes) -> str:
    """Return the message for an error of the tokenizer. Python's parser supplies the detail."""
    if error == tokenizer.TOO_DEEP:
        return f"objects and arrays nest more than {tokenizer.MAX_DEPTH} deep; flatten them"
    if error == tokenizer.LONE_SURROGATE:
        return "a string has half of a surrogate pair, which UTF-8 cannot hold; mend or remove it"
    if b"\0" in line:
        return f"this line has a NUL, so it is not text; {DECODING_REMEDY}"
    what = "not an object" if error == tokenizer.NOT_AN_OBJECT else "not JSON"
    try:
        json.loads(line.decode(errors="replace"), parse_int=str)
    except json.JSONDecodeError as cause:
        what = f"not JSON ({cause.msg}: character {cause.colno})"
    except RecursionError:
        pass
    return f"this is {what}; {ONE_OBJECT_A_LINE}"
