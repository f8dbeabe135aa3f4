"""The kernels that list, measure and decode pages. structs.py describes what they are told.

kernels.cu has the CUDA kernels, and cpu.py the same for Numba. Each .cuh file has a cpu file of the
same name, for one job: listing pages, planning a batch of them, or decoding one part of a page.
"""

from spanmem.device.kernels.module import KernelModule

KERNELS = KernelModule(__file__)
