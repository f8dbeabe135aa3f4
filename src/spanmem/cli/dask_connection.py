"""The options, TLS setup and error handling of the commands that reach a Dask scheduler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeVar

import click

from spanmem.errors import SpanmemError

_Command = TypeVar("_Command", bound=Callable[..., Any])
_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)


def scheduler_options(function: _Command) -> _Command:
    """Give a command the argument SCHEDULER, and the `connection_options`."""
    return click.argument("scheduler", required=False)(connection_options(function))


def connection_options(function: _Command) -> _Command:
    """Give a command the options for TLS and for a scheduler file."""
    for add in (
        click.option(
            "--tls-key", type=_FILE, help="Its private key, if that is not in the same file."
        ),
        click.option("--tls-cert", type=_FILE, help="This process's certificate, as PEM."),
        click.option("--tls-ca-file", type=_FILE, help="The authority's certificate, as PEM."),
        click.option(
            "--scheduler-file", help="The scheduler's JSON file, in place of its address."
        ),
    ):
        function = add(function)
    return function


def security(role: str, ca_file: str | None, cert: str | None, key: str | None) -> Any:
    """Return the ``Security`` of a "client" or a "worker", or None to leave TLS to Dask."""
    from distributed import Security

    if not (ca_file or cert or key):
        return None
    if not (ca_file and cert):
        raise ValueError("TLS needs both --tls-ca-file and --tls-cert")
    files = {"tls_ca_file": ca_file, f"tls_{role}_cert": cert, f"tls_{role}_key": key}
    given = {name: path for name, path in files.items() if path}
    return Security(require_encryption=True, **given)


def connect(
    scheduler: str | None,
    scheduler_file: str | None,
    tls_ca_file: str | None,
    tls_cert: str | None,
    tls_key: str | None,
) -> Any:
    """Return a Dask client, given the values of the `scheduler_options`."""
    from distributed import Client

    from spanmem.cluster.addresses import scheduler_address

    address = scheduler_address(scheduler, scheduler_file)
    tls = security("client", tls_ca_file, tls_cert, tls_key)
    return Client(address, scheduler_file=scheduler_file, security=tls)


class _CommandError(click.ClickException):
    """An error that click shows as one line, in the form of spanmem's other errors."""

    def show(self, file: IO[Any] | None = None) -> None:
        click.echo(f"spanmem: {self.message}", err=True)


@contextmanager
def errors_in_short() -> Iterator[None]:
    """Turn a user's error into one line.

    `main` does that too, but these commands also run under ``dask``, which would print a traceback.
    """
    try:
        yield
    except (SpanmemError, OSError, ValueError, TypeError, ImportError, RuntimeError) as error:
        cause: BaseException = error
        while type(cause) is RuntimeError and cause.__cause__:  # Dask's "failed to start"
            cause = cause.__cause__
        raise _CommandError(str(cause) or type(cause).__name__) from None
