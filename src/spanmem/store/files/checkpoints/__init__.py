"""Checkpoints: a folder with a checksummed file for each rank and column, and a manifest.

Start with folder.py, which graphs use too. tensor.py and kv.py save and load the two stores through
it. manifest.py and checksums.py have the two file formats, which docs/formats.md describes.
"""
