"""Reads JSON Lines, which have one object on each line.

Start with `reader`. `tokenizer` makes a token of each value, `key_paths` finds the keys that lead
to it, `inference` chooses the types, and `parser` builds the columns. `dialect` joins these to
`spanmem.io.text`.
"""

from spanmem.io.json.reader import open_json_lines

__all__ = ["open_json_lines"]
