"""Makes a new process's CUDA context while Python is still importing."""

# These run before ``sys.path`` is set, so they can use only the standard library.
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
"""After this, a change to the environment no longer changes the devices."""
IN_THE_BACKGROUND = _START + "threading.Thread(target=start_cuda).start()\n"
