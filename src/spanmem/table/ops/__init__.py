"""Operators on record batches, beyond the select, take and filter of `RecordBatch` itself.

- pack.py: copies batches or pieces end to end into one buffer.
- concat.py: concatenates any batches, by uniting their dictionaries first.
- category_order.py: the one order of an ordered dictionary's chunks.
- partition.py, split.py: cut a batch by its keys' hashes, or into runs of rows.
- join.py: the hash table of a join's build side.
- stack.py: many short columns as one long one.
- checksum.py: a checksum of the values.
- borrowed_buffers.py: copies batches that view a caller's memory.
"""
