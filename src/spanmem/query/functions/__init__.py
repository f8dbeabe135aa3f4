"""The registry of functions. Each entry has a type rule, a CPU form and perhaps a CUDA form.

Start with registry.py. scalar/ has the entries with Polars' semantics, column_functions.py those
with `Column`'s, and aggregates.py the aggregate functions. evaluation.py computes expressions with
no generated code, and cuda.py says how a CUDA form is written.
"""
