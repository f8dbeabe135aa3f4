"""The machinery that the CSV and JSON Lines readers share. docs/text-files.md is the manual.

Files are read twice. `schema_inference` makes the first pass, which finds the columns' types and
the places where the files can be split. `source` makes the second, which yields tables. Start with
`dialect`, the interface that each format fills for both passes.

- `text_file` decompresses and decodes a file, and cuts it into blocks of whole records.
- `value_kinds` says what kind of value a text spells, and `conversion` converts it.
- `batches` joins parsed blocks into record batches.
- `hive_columns` adds the columns that folders' names spell.
"""
