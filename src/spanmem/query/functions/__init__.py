"""The registry of functions. Each entry has a type rule, a CPU form and perhaps a CUDA form.

Start with registry.py. evaluation.py computes expressions with no generated code, and aggregates.py
has the aggregate functions.
"""
