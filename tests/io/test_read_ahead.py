"""Producers that run ahead on threads, with their items given in order."""

import subprocess
import sys
from functools import partial

import pytest

from spanmem.io.scan.read_ahead import read_ahead

_AT_EXIT = """
import atexit
from spanmem.io.scan.read_ahead import read_ahead

atexit.register(lambda: print(*read_ahead([lambda: range(3)] * 2, threads=2, depth=1)))
"""


def test_items_come_in_order_and_then_a_producers_error():
    def failing():
        yield 100
        raise ZeroDivisionError

    producers = [partial(range, start, start + 10) for start in range(0, 100, 10)]
    items = read_ahead([*producers, failing], threads=3, depth=2)
    assert [next(items) for _ in range(101)] == list(range(101))
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_it_works_once_the_pool_can_have_no_threads():
    output = subprocess.check_output([sys.executable, "-c", _AT_EXIT], text=True, timeout=60)
    assert output == "0 1 2 0 1 2\n"
