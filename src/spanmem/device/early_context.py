"""Makes a new process's CUDA context while Python is still importing."""

# These run before ``sys.path`` is set, so they can use only the standard library's threads.
_START = """
import contextlib, ctypes, threading
def start_cuda():
    with contextlib.suppress(OSError):
        cuda = ctypes.CDLL("libcuda.so.1")
        if cuda.cuInit(0) == 0:
            first = ctypes.byref(ctypes.c_void_p()), 0
            threading.Thread(target=cuda.cuDevicePrimaryCtxRetain, args=first).start()
"""
FIX_THE_DEVICES = _START + "start_cuda()\n"
"""Code that starts CUDA at once. Later changes to the environment no longer change the devices."""
IN_THE_BACKGROUND = _START + "threading.Thread(target=start_cuda).start()\n"
"""Code that starts CUDA on another thread."""
