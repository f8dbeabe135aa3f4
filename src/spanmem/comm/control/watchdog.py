"""Warns when a rank has waited long in a collective call that other ranks have not made.

The deadlock detector sees only waits inside spanmem. This also covers a rank that is held up
elsewhere, such as in torch's ``dist.barrier()``.
"""

import inspect
import itertools
import logging
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass

from spanmem.comm.control.stacks import function_of, thread_stacks
from spanmem.comm.control.wait import Wait

WARNING_SECONDS = 30.0
ANSWER_SECONDS = 1.0
"""How long before the warning the missing ranks are asked what they are doing."""

_MAX_RANKS_NAMED = 16
_JOB_RUNNERS = "spanmem.launch."
"""The modules that call a user's job. What lies below them on a stack is not part of a call."""


@dataclass(frozen=True)
class CallSite:
    """The place at which a thread entered spanmem."""

    function: str
    """The outermost function of spanmem's, as "module:name"."""
    line: str
    """The user's line that called it. It is empty on a thread of spanmem's own."""

    @classmethod
    def of_this_thread(cls, *, skip: int = 0) -> "CallSite":
        """Walk up the stack from the caller, or from ``skip`` frames above it."""
        function = ""
        stack = traceback.walk_stack(inspect.currentframe())
        for frame, line_number in itertools.islice(stack, 1 + skip, None):
            module = str(frame.f_globals.get("__name__"))
            package = module.partition(".")[0]
            if module.startswith(_JOB_RUNNERS):
                break
            if package == "spanmem":
                function = function_of(frame)
            elif package != "torch" and package not in sys.stdlib_module_names:
                code = frame.f_code
                return cls(function, f"{code.co_filename}:{line_number}, in {code.co_name}")
        return cls(function, "")


class WatchedWait:
    """The watchdog's state for one wait."""

    def __init__(self, site: CallSite, since: float) -> None:
        self.site = site
        self.since = since
        self.next_check = since + WARNING_SECONDS - ANSWER_SECONDS
        self.has_warned = False
        self.unanswered: frozenset[int] | None = None
        """The ranks that have not said that they are in the same function. None until asked."""


class Watchdog:
    """Warns once for a wait, and only of ranks that are outside the function that waits.

    A rank that is still doing its part of the same function, such as writing its share of a
    checkpoint, is only slower. Such ranks are asked again after each further period.
    """

    def __init__(self, rank: int, post: Callable[..., None], lock: threading.Condition) -> None:
        """``post`` and ``lock`` are the communicator's."""
        self._rank = rank
        self._post = post
        self._lock = lock
        self._question_numbers = itertools.count()
        self._open_questions = weakref.WeakValueDictionary[int, WatchedWait]()

    def check(self, watch: WatchedWait, wait: Wait) -> None:
        """Ask or warn, if it is time. Call this now and then during a wait, under the lock."""
        now = time.monotonic()
        if watch.has_warned or now < watch.next_check:
            return
        absent = wait.absent()
        if not absent or self._rank in absent:  # data is on its way, or this rank is still at work
            watch.unanswered = None
        elif watch.unanswered is None:
            self._ask(watch, absent)
            watch.next_check = now + ANSWER_SECONDS
        elif missing := sorted(watch.unanswered.intersection(absent)):
            watch.has_warned = True
            self._warn(watch, wait, missing)
        else:
            watch.unanswered = None
            watch.next_check = now + WARNING_SECONDS - ANSWER_SECONDS

    def on_question(self, peer: int, number: int, function: str) -> None:
        """Answer "busy" if some thread of this rank is in the function, and otherwise nothing."""
        if any(function in stack for stack in thread_stacks().values()):
            self._post(peer, "busy", number)

    def on_busy(self, peer: int, number: int) -> None:
        with self._lock:
            watch = self._open_questions.get(number)
            if watch and watch.unanswered:
                watch.unanswered -= {peer}

    def _ask(self, watch: WatchedWait, absent: Collection[int]) -> None:
        number = next(self._question_numbers)
        watch.unanswered = frozenset(absent)
        self._open_questions[number] = watch
        for rank in absent:
            self._post(rank, "busy?", number, watch.site.function)

    def _warn(self, watch: WatchedWait, wait: Wait, missing: list[int]) -> None:
        site = watch.site
        where = wait.what or "a collective call"
        if site.line:
            function = site.function.partition(":")[2]
            where += f" ({function} at {site.line})" if function else f" (at {site.line})"
        logging.getLogger("spanmem").warning(
            "spanmem: rank %d has waited %.0f s in %s for %s to call %s. It goes on waiting. If "
            "that is not just slow work, note that all ranks must make the same collective calls "
            "in the same order, those of other libraries included.",
            self._rank,
            time.monotonic() - watch.since,
            where,
            _ranks_in_words(missing),
            wait.counterpart or "it",
        )


def _ranks_in_words(ranks: list[int]) -> str:
    named = ", ".join(map(str, ranks[:_MAX_RANKS_NAMED]))
    if len(ranks) > _MAX_RANKS_NAMED:
        named += f" and {len(ranks) - _MAX_RANKS_NAMED:,} more"
    return f"rank {named}" if len(ranks) == 1 else f"ranks {named}"
