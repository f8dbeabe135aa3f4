"""Reads CSV as people save it. A value whose meaning is ambiguous stays text, with a warning.

Start with `reader`. `header` finds a file's separator and column names, `tokenizer` splits its
rows, `inference` chooses the types, and `dialect` joins these to `spanmem.io.text`.
"""

from spanmem.io.csv.reader import open_csv_files

__all__ = ["open_csv_files"]
