"""The ``dask cuda`` commands, which are spanmem's ``worker`` and ``config``."""

import click

from spanmem.cli.config import command as config
from spanmem.cli.worker import command as worker

__all__ = ["config", "cuda", "worker"]

cuda = click.Group("cuda", [worker, config], help="Dask workers on GPUs, from spanmem.")

if __name__ == "__main__":
    worker()
