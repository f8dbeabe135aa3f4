"""The machine below everything else: its GPUs, cores and system calls, and the kernel compilers.

``discovery.py`` finds GPUs, ``gpu.py`` opens one, and ``kernels/`` calls code on either device.
"""
