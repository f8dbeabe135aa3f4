"""Saves stores and loads them. docs/store-files.md is the manual.

checkpoints/ has spanmem's own format, and formats/ the others: .npy, Parquet, WholeGraph's parts
and datasets. Both move rows through the host in batches, by batching.py.
"""
