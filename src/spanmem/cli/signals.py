"""Turns Ctrl-C, SIGTERM and SIGHUP into an exception, so that a command can clean up."""

import os
import signal
import time
import weakref

from spanmem.threads import start_thread

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RESEND_SECONDS = 0.02


class StoppedBySignal(BaseException):
    """Raised on the main thread when the signal ``number`` asks the command to stop."""

    def __init__(self, number: int) -> None:
        self.number = number


def signals_to_handle() -> list[signal.Signals]:
    """Return the signals that should stop the command. Under nohup, SIGHUP is not one."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in _STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]


def raise_on_stop_signals() -> None:
    """Make the first signal raise `StoppedBySignal`. Later ones cannot cut the cleaning up short.

    Python discards an exception that is raised in a finalizer, and so do some imports. So the
    signal is sent again if its exception is dropped before `ignore` is called.
    """
    in_flight = weakref.WeakSet[StoppedBySignal]()

    # This is a function of its own so that the traceback's frames hold no reference to the error.
    def tracked(stopped: StoppedBySignal) -> StoppedBySignal:
        in_flight.add(stopped)
        weakref.finalize(stopped, _resend_soon, stopped.number).atexit = False
        return stopped

    def handler(number: int, frame: object) -> None:
        if not in_flight:
            raise tracked(StoppedBySignal(number))

    for number in signals_to_handle():
        signal.signal(number, handler)


def _resend_soon(number: int) -> None:
    def resend() -> None:
        time.sleep(_RESEND_SECONDS)
        os.kill(os.getpid(), number)

    if signal.getsignal(number) != signal.SIG_IGN:
        start_thread("signal", resend)


def ignore() -> None:
    """Ignore those signals from now on, as a command does once it must run to its end."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
