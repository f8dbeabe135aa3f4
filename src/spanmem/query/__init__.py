"""`Dataset`, the lazy table over all ranks, and the plans that it runs.

Start with dataset.py. `from_files` and `from_memory` make datasets, and `steps`,
`function_steps` and `polars_steps` turn a method's arguments into the nodes of logical/. tracing/
makes expressions of users' functions. `planning` applies the rules of optimizer/ and chooses the
operators of physical/, which `actions` and `write_parquet` run.
"""
