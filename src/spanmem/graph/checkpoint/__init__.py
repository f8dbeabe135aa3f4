"""Saves a graph as a checkpoint, and loads it on any number of ranks. Start with `save`.

docs/formats.md describes what is written.
"""
