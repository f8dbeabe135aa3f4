import subprocess
import sys
import threading

import pytest

from spanmem.threads import ThreadPool, start_thread
from tests.forking import fork


def thread_name():
    return threading.current_thread().name


def test_threads_are_named_after_their_jobs():
    names = []
    start_thread("lone", lambda: names.append(thread_name())).join()
    with ThreadPool("pool", 1) as pool:
        assert [*names, pool.submit(thread_name).result()] == ["spanmem-lone", "spanmem-pool_0"]
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(thread_name)


def test_a_forked_process_runs_tasks_itself():
    def work():
        assert pool.submit(thread_name).result(60) == thread_name()
        assert isinstance(pool.submit(int, "x").exception(60), ValueError)

    with ThreadPool("pool", 1) as pool:
        pool.submit(thread_name).result()
        assert fork(work)() == 0


def test_tasks_still_run_while_the_interpreter_exits():
    code = """
import atexit
from spanmem.threads import ThreadPool
pool = ThreadPool("pool", 1)
atexit.register(lambda: print(pool.submit(pow, 2, 5).result()))
"""
    assert subprocess.check_output([sys.executable, "-c", code]) == b"32\n"
