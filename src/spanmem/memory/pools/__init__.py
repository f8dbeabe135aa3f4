"""The allocators of device memory, host memory and the spill file. They never spill.

Start with ``accounting.py``, which counts against a budget, and then ``slab_pool.py``."""
