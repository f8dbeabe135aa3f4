"""The kernels that list, measure and decode pages. structs.py describes what they are told.

kernels.cu has the CUDA kernels, and cpu.py the same for Numba. Each .cuh file has a cpu file of the
same name, for one part of a page: its header, its levels, or its values and their encodings.
"""

from spanmem.device.kernels.module import KernelModule

KERNELS = KernelModule(__file__)
