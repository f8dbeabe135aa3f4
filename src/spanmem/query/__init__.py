"""`Dataset`, the lazy table over all ranks, and the plans that it runs.

Start with dataset.py. `from_files` and `from_memory` make datasets, `planner` turns a method's
arguments into plan nodes, and `actions` and `write_parquet` run a plan. The operators are in
physical/.
"""
