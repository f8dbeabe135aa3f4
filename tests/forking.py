"""Forks a process at a chosen moment of another thread."""

import contextlib
import faulthandler
import os
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor


def fork(work):
    """Gives what lets the child do its work, and then gives its status."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            faulthandler.enable(2)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os.read(reading, 1)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def finish():
        os.write(writing, b".")
        os.close(reading), os.close(writing)
        return os.waitpid(child, 0)[1]

    return finish


@contextlib.contextmanager
def another_thread_inside(*contexts):
    inside, leave = threading.Event(), threading.Event()

    def stay():
        with contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            inside.set()
            leave.wait()

    with ThreadPoolExecutor(1) as pool:
        staying = pool.submit(stay)
        try:
            assert inside.wait(60)
            yield
        finally:
            leave.set()
        staying.result()
