"""Checkpoints of stores, and the files that they are loaded from and written to."""
