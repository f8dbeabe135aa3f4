"""`Trace`, the record of whether a function did nothing but apply operators to columns."""

import dis
import inspect
from collections.abc import Callable
from typing import Any

from spanmem.table.table import Table

_STARTS_A_HANDLER = dis.opmap["PUSH_EXC_INFO"]


class Trace:
    """A Trace stands for one call of a user's function.

    Whatever could let the function's result depend on the rows in another way than its expression
    says makes the trace opaque. That raises nothing, so the function cannot catch it, and the call
    still gives the result's type.
    """

    def __init__(self) -> None:
        self.is_opaque = False

    def call(self, function: Callable[[Table], Any], table: Table) -> Any:
        """Call the function. This frame marks where its own frames begin."""
        return function(table)

    def may_catch_errors(self) -> bool:
        """Say whether any frame of the running function has a ``try`` or a ``with`` block.

        It could then answer an operator's error, which only some rows cause, with other values.
        """
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not Trace.call.__code__:
            is_ours = frame.f_globals.get("__package__") == __package__
            if not is_ours and _STARTS_A_HANDLER in frame.f_code.co_code[::2]:
                return True
            frame = frame.f_back
        return frame is None  # The operator was called on another thread.
