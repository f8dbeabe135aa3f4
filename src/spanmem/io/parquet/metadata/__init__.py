"""Reads and checks what describes a Parquet file: its footer, statistics and page headers.

Start with footer.py.
"""
