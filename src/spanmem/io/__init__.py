"""Reading and writing files, within the budget.

Start with opening.py, which turns a path into a `FileSource`. Each folder imports only from those
below it:

- csv/, json/, text/, parquet/ and ipc/: the formats, with text/ shared by the first two.
- scan/: the `FileSource` interface, and the threads that decode ahead for every format.
- commit/: making an output folder appear whole or not at all.
- predicates/: a read's ``filter=``, and the pruning by statistics.
- schema/: one schema for files whose columns differ.
- listing/: which files make up a table.
- filesystems/: local disks and object stores.
"""
