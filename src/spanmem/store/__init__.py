"""The stores: rows that all ranks read and write as one, by number or by key.

Start with tensor.py (`DistTensor`) and kv.py (`KVStore`), the public classes. Each folder below
imports only those that follow it:

- files/: checkpoints, and conversions from and to files and datasets.
- backend/: runs a call on all ranks, in rounds that fit the budget.
- placement/: allocates the rows, and chooses the sources through which they are read.
- cache/: a source that keeps frequent rows where kernels run.
- sources/: turn ids into rows, from memory, from the disk or from other ranks.
- kernels/: move, deduplicate, look up and update rows on one device.
"""
