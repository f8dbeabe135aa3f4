"""The ``spanmem`` command line.

Each subcommand is the ``command`` in the file of its name. So that ``--help`` is quick, those files
import the rest of spanmem only inside the functions that need it. `dask_connection.py`,
`signals.py`, `tpch.py` and `under_launcher.py` serve the subcommands.
"""

import atexit
import gc
import sys

import click

from spanmem import __version__
from spanmem.cli import config, demo, doctor, report, run, shuffle, signals, sql, worker
from spanmem.errors import RankFailed, SpanmemError, failure_summary

_USER_ERRORS = (SpanmemError, OSError, ValueError, KeyError, TypeError, MemoryError, ImportError)
"""The errors that are shown as one line, with no traceback."""


@click.group(
    commands=[
        module.command for module in (config, demo, doctor, report, run, shuffle, sql, worker)
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def group() -> None:
    """GPUs, host memory and disks as one memory."""


def main() -> None:
    """Run the command line, and turn errors and signals into a message and an exit status."""
    atexit.register(gc.freeze)  # or Python would search all that was imported for garbage
    try:
        signals.raise_on_stop_signals()
        group(prog_name="spanmem")
    except signals.StoppedBySignal as stopped:
        signals.ignore()
        click.echo("spanmem: interrupted", err=True)
        sys.exit(128 + stopped.number)
    except _USER_ERRORS as error:
        click.echo(f"spanmem: {_one_line(error)}", err=True)
        sys.exit(1)


def _one_line(error: BaseException) -> str:
    if isinstance(error, RankFailed):
        if isinstance(error.__cause__, SpanmemError | OSError):
            return _one_line(error.__cause__)
        return failure_summary(error)
    return str(error.args[0] if isinstance(error, KeyError) else error)
