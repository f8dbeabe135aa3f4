"""The stores' work on one device. Nothing here involves another rank.

rows/ moves rows by their ids, and is the place to start. dedup/ finds equal ids, update/ adds to
rows or trains them, and key_index/ maps a key to its row. dtypes.py describes a row, and scratch.py
gives the kernels their temporary memory.

Arrays are passed as addresses. A call has ``count`` *items*, and each item has a 64-bit id.
"""
