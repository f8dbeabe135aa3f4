"""What the soak asks of a rank."""

import faulthandler
import json
import os
import signal
import time
import traceback
from pathlib import Path
from typing import Any

import spanmem as sm
from benchmarks.soak.operations import Operation


def enlist(ctx: sm.Context, notes: Path) -> int:
    """From now on SIGUSR1 writes this rank's stacks. Gives its process's id."""
    ctx.state["stacks"] = file = (notes / f"stacks-{ctx.rank}").open("w")
    faulthandler.register(signal.SIGUSR1, file)
    return os.getpid()


def prepare(ctx: sm.Context, operation: Operation) -> None:
    """Apart, so that no kill is spent on making data."""
    ctx.state["inputs"] = operation.inputs(ctx.rank)


def perform(ctx: sm.Context, operation: Operation) -> tuple[Any, float]:
    """The result, and the seconds that it took."""
    began = time.monotonic()
    return operation.run(ctx, ctx.state.pop("inputs")), time.monotonic() - began


def perform_until_failure(ctx: sm.Context, operation: Operation, notes: Path) -> None:
    """Leaves a note of what was raised, since the caller gets only one rank's error."""
    try:
        while True:
            operation.run(ctx, ctx.state["inputs"])
    except BaseException as error:
        blamed = error.rank if isinstance(error, sm.RankFailed) else None
        note = {"at": time.monotonic(), "blamed": blamed, "traceback": traceback.format_exc()}
        (notes / f"raised-{ctx.rank}").write_text(json.dumps(note))
        raise
