"""The ``spanmem`` command. Each subcommand has a file, and imports the runtime only to run."""

import atexit
import gc
import sys

import click

from spanmem import __version__
from spanmem.cli import config, demo, doctor, report, run, shuffle, signals, worker
from spanmem.errors import RankFailed, SpanmemError, in_short

_USERS_ERRORS = (SpanmemError, OSError, ValueError, KeyError, TypeError, MemoryError, ImportError)


@click.group(
    commands=[file.command for file in (config, demo, doctor, report, run, shuffle, worker)],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def group() -> None:
    """GPUs, host memory and disks as one memory."""


def main() -> None:
    atexit.register(gc.freeze)  # or Python would search all that was imported for garbage
    try:
        signals.raise_on_the_first()
        group(prog_name="spanmem")
    except signals.StoppedBySignal as stopped:
        signals.ignore()
        click.echo("spanmem: interrupted", err=True)
        sys.exit(128 + stopped.number)
    except _USERS_ERRORS as error:
        click.echo(f"spanmem: {_in_short(error)}", err=True)
        sys.exit(1)


def _in_short(error: BaseException) -> str:
    if isinstance(error, RankFailed):
        if isinstance(error.__cause__, SpanmemError | OSError):
            return _in_short(error.__cause__)
        return in_short(error)
    return str(error.args[0] if isinstance(error, KeyError) else error)
