"""Ctrl-C and its kin as an exception, so that a command cleans up."""

import signal

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def raise_on_the_first() -> None:
    """Later ones are ignored, so that they cannot cut the cleaning up short."""

    def stop(number: int, frame: object) -> None:
        ignore()
        raise Stopped(number)

    for number in _STOPPING:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, stop)


def ignore() -> None:
    for number in _STOPPING:
        signal.signal(number, signal.SIG_IGN)
