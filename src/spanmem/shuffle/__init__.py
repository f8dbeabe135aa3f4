"""The out-of-core shuffle, which brings the rows of each partition to the rank that owns it.

Start with ``shuffler.py``. A batch is partitioned into one `ShuffleChunk` for each owner
(``chunk.py``, by ``ownership.py``), perhaps compressed (``compression.py``), and sent
(``exchange.py``). The owner keeps its chunks spillable (``partition_buffer.py``) until their
pieces are joined into tables (``extraction.py``).

A *bucket* is a group of neighbouring partitions: just one, unless there are very many. A *piece*
is one bucket's rows within one chunk.
"""
