"""Memory as the system and the driver count it, and what a run leaves behind."""

import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pynvml


def resident(field="VmRSS", pid="self"):
    """A process's resident bytes now, or with "VmHWM" at their highest."""
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def card_used():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used


@contextmanager
def card_growth():
    """How far the card's use rises. Nothing else may be starting on it."""
    seen, stop, before = SimpleNamespace(peak=0), threading.Event(), card_used()

    def sample():
        while not stop.wait(0.002):
            seen.peak = max(seen.peak, card_used() - before)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield seen
    finally:
        stop.set()
        thread.join()


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def until(condition, what):
    """For states of other processes, which send no event."""
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return result


def lane_on_one_host():
    """Whether the system lets one child process read another."""
    read = "import sys; open(f'/proc/{sys.argv[1]}/mem', 'rb')"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        done = subprocess.run([sys.executable, "-c", read, str(other.pid)], capture_output=True)
    return "ring" if done.returncode else "direct"


def open_files_in(folder):
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return [link for link in links if link.startswith(str(folder))]
