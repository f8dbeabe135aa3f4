"""Arrow tables on either device, and the operators that work on one rank.

Rows are held by three types. A `Table` (and a `Column`) is a list of record batches. A
`RecordBatch` holds any columns, in spillable buffers. A `FlatColumn` is one column of one batch, as
kernels take it. Start with layout.py, which says how a schema is stored, and then record_batch.py.

From the bottom up:

- layout.py, types.py: how Arrow types are stored, and which of them go together.
- flat_column.py, pieces.py: what kernels read and write.
- kernels/: one folder an operator, with its CUDA and CPU kernels.
- record_batch.py: the batch, with select, take, filter and slice.
- coded_text.py: strings that a batch stores as codes, which users do not see.
- ops/: other operators on batches, such as concatenation, partition and join.
- interop/: to and from Arrow, pandas and cuDF.
- functions/: what a `Column` computes where one kernel is not enough.
- schemas.py, column.py, table.py, serialization.py: names, and the public classes.
"""
