"""How one file of JSON Lines is cut, examined and parsed."""

import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from spanmem.io.json import inference, tokenizer
from spanmem.io.json.inference import JsonObservations, JsonTypeConflict
from spanmem.io.json.key_paths import JsonBlock, KeySelection
from spanmem.io.json.parser import JsonParser
from spanmem.io.text.text_file import TextParseError

ONE_OBJECT_A_LINE = "JSON Lines has one whole object on each line"


@dataclass(frozen=True)
class JsonDialect:
    """The `Grammar` of the file called ``label``, whose text begins at byte ``start``.

    The user has given the types of the columns ``typed``. Those of ``untyped`` are to be found.
    """

    label: str
    start: int
    typed: frozenset[str]
    untyped: KeySelection
    line = 0

    def cut(self, data: bytes, stop: int, final: bool, max_cells: int) -> JsonBlock:
        end = data.find(b"\n", stop - 1) + 1 or (len(data) if final else data.rfind(b"\n") + 1)
        first_line = data.find(b"\n", 0, end) + 1 or end
        room = max(min(max_cells, end), first_line)  # a token takes at least a byte
        text, keys = np.empty((2, end), np.uint8)
        text_offsets, key_offsets, kinds, parents, token_lines = np.empty((5, room + 1), np.int32)
        start = pa.py_buffer(data).address
        taken, lines, count, fault = tokenizer.tokenize(
            start=start,
            end=start + end,
            text=text.ctypes.data,
            text_offsets=text_offsets,
            keys=keys.ctypes.data,
            key_offsets=key_offsets,
            kinds=kinds[:room],
            parents=parents,
            lines=token_lines,
        )
        if fault:
            raise TextParseError(lines, _describe(fault, data[taken:end].partition(b"\n")[0]))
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

    def examine(
        self, block: JsonBlock, findings: JsonObservations | None
    ) -> tuple[int, JsonObservations | None]:
        if not len(block.kinds):
            return 0, findings
        return inference.examine(block, self.label, self.untyped, findings)

    def merge(self, findings: JsonObservations, later: JsonObservations) -> JsonObservations:
        try:
            findings.add(later)
        except JsonTypeConflict as conflict:
            raise TextParseError(0, str(conflict)) from None
        return findings

    def parser(self, schema: pa.Schema) -> JsonParser:
        return JsonParser(schema, self.typed)


def _describe(fault: int, line: bytes) -> str:
    if fault == tokenizer.TOO_DEEP:
        return f"objects and arrays nest more than {tokenizer.MAX_DEPTH} deep; flatten them"
    if fault == tokenizer.LONE_SURROGATE:
        return "a string has half of a surrogate pair, which UTF-8 cannot hold; mend or remove it"
    what = "not an object" if fault == tokenizer.NOT_AN_OBJECT else "not JSON"
    try:
        json.loads(line.decode(errors="replace"), parse_int=str)
    except json.JSONDecodeError as error:
        what = f"not JSON ({error.msg}: character {error.colno})"
    except RecursionError:
        pass
    return f"this is {what}; {ONE_OBJECT_A_LINE}"
