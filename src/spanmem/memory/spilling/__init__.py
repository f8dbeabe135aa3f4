"""Moves buffers between the device, the host and the disk, and chooses which to evict.

Start with ``mover.py``."""
