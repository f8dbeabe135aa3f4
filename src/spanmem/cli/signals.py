"""Ctrl-C and its kin as an exception, so that a command cleans up."""

import os
import signal
import threading
import weakref

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REPEAT_SECONDS = 0.02


class StoppedBySignal(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def raise_on_the_first() -> None:
    """Later ones are ignored, so that they cannot cut the cleaning up short.

    Python discards an exception that is raised in a finalizer, and so do some imports. So the
    signal is sent again if its exception is dropped before `ignore` is called.
    """
    in_flight = weakref.WeakSet[StoppedBySignal]()

    def tracked(stopped: StoppedBySignal) -> StoppedBySignal:
        in_flight.add(stopped)
        weakref.finalize(stopped, _repeat_soon, stopped.number).atexit = False
        return stopped

    def stop(number: int, frame: object) -> None:
        if not in_flight:
            raise tracked(StoppedBySignal(number))

    for number in _STOPPING:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, stop)


def _repeat_soon(number: int) -> None:
    if signal.getsignal(number) != signal.SIG_IGN:
        timer = threading.Timer(_REPEAT_SECONDS, os.kill, [os.getpid(), number])
        timer.daemon = True
        timer.start()


def ignore() -> None:
    for number in _STOPPING:
        signal.signal(number, signal.SIG_IGN)
