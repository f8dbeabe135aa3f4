"""Calls `initialize` in a Dask process that is started with ``--preload spanmem.preload``."""

import click

__all__ = ["dask_setup"]


@click.command()
@click.option("--create-cuda-context/--no-create-cuda-context", default=False)
def dask_setup(server: object, create_cuda_context: bool) -> None:
    """Dask calls this as a scheduler or a worker starts, with the preload's own flags."""
    from spanmem.cluster.initialize import initialize

    initialize(create_cuda_context)
