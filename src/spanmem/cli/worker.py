"""``spanmem worker`` runs a Dask worker on each of this machine's GPUs."""

from collections.abc import Callable
from typing import Any

import click

from spanmem.cli import dask_connection, signals

_CLOSING_SECONDS = 10
_Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _check_preload_argv(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    from distributed.preloading import validate_preload_argv

    return list(validate_preload_argv(context, parameter, value))


def _switch(name: str, text: str, default: bool | None = None) -> _Decorator:
    """Make an on/off option: --enable-X/--disable-X without a default, else --X/--no-X."""
    on, off = ("enable-", "disable-") if default is None else ("", "no-")
    return click.option(f"--{on}{name}/--{off}{name}", default=default, help=text)


def _size(name: str, text: str, default: str | None = None) -> _Decorator:
    return click.option(f"--{name}", metavar="SIZE", default=default, help=text)


@click.command("worker", context_settings={"ignore_unknown_options": True})
@dask_connection.scheduler_options
@click.argument("preload_argv", nargs=-1, type=click.UNPROCESSED, callback=_check_preload_argv)
@click.option("--device", type=click.Choice(["auto", "cuda", "cpu"]), help="Default: auto.")
@click.option("--nworkers", "n_workers", type=int, help="Default: one for each GPU.")
@click.option("--nthreads", type=int, default=1, help="For each worker. Default: 1.")
@click.option("--name", help="With several workers it gets -0, -1, ...")
@_size("device-memory", "A worker's hard budget on its GPU. Default: 90% of it.")
@_size("device-memory-limit", "Where results start to spill; 0 is off. Default: 80%.", "default")
@_size("memory-limit", "Dask's limit for a worker's process; 0 is off. Default: auto.", "auto")
@_size("host-memory", "Results beyond this go to disk. Default: 60% of --memory-limit.")
@click.option("--local-directory", metavar="DIR", help="For Dask's files, and for spilling.")
@click.option("--spill-dir", metavar="DIR", help="For spilling, if not --local-directory.")
@click.option("--log-spilling", is_flag=True, help="Log each spill and return.")
@_size("rmm-pool-size", "Use an RMM pool that starts at this size.")
@_size("rmm-maximum-pool-size", "The most that it may grow to.")
@_switch("rmm-managed-memory", "Use CUDA's managed memory, through RMM.", False)
@_switch("rmm-async", "Use CUDA's asynchronous allocator, through RMM.", False)
@_size("rmm-release-threshold", "What that allocator may keep idle.")
@click.option(
    "--set-rmm-allocator-for-libs",
    "rmm_allocator_external_lib_list",
    metavar="cupy,torch",
    help="Libraries that allocate through RMM.",
)
@click.option("--rmm-log-directory", metavar="DIR", help="Gets a log of each worker's RMM calls.")
@_switch("rmm-track-allocations", "Have RMM keep a list of its allocations.", False)
@_switch("cudf-spill", "Leave cuDF's results to its own spilling.")
@click.option("--cudf-spill-stats", type=int, default=0, help="cuDF's level of spill statistics.")
@click.option("--protocol", help="tcp, tls or ucx. Default: the scheduler's.")
@_switch("tcp-over-ucx", "Default: UCX chooses, here and for the next three.")
@_switch("infiniband", "InfiniBand, over UCX.")
@_switch("nvlink", "NVLink, over UCX.")
@_switch("rdmacm", "UCX's RDMA connection manager.")
@click.option("--host", help="To listen on. Default: the one that reaches the scheduler.")
@click.option("--interface", help="The network interface to listen on, such as ib0.")
@click.option("--worker-port", metavar="PORT[:LAST]", help="Default: any that is free.")
@click.option("--listen-address", help="For a single worker, such as tcp://0.0.0.0:9000.")
@click.option("--contact-address", help="Where others reach that, if it differs.")
@_switch("dashboard", "Serve each worker's dashboard. Default: on.", True)
@click.option("--dashboard-address", help="Default: any port of the worker's host.")
@click.option("--dashboard-prefix", help="The path under which it is served.")
@click.option("--death-timeout", metavar="SECONDS", help="How long to wait for the scheduler.")
@click.option("--pid-file", metavar="FILE", help="Holds this process's id while it runs.")
@click.option("--resources", metavar='"A=1 B=2"', help="Each worker's, for Dask's constraints.")
@click.option("--preload", multiple=True, is_eager=True, help="A module or file with dask_setup.")
@click.option("--pre-import", metavar="MODULE[,MODULE]", help="Imported as each worker starts.")
@click.option("--worker-class", metavar="MODULE.CLASS", help="A subclass of Dask's Worker.")
@click.option(
    "--multiprocessing-method",
    type=click.Choice(["spawn", "fork", "forkserver"]),
    default="spawn",
    help="Default: spawn.",
)
@click.option("--enable-jit-unspill/--disable-jit-unspill", "jit_unspill", hidden=True)
@click.option("--shared-filesystem/--no-shared-filesystem", hidden=True)
def command(
    tls_ca_file: str | None,
    tls_cert: str | None,
    tls_key: str | None,
    multiprocessing_method: str,
    **options: Any,
) -> None:
    """Start a Dask worker on each GPU, for the scheduler at the address SCHEDULER.

    A SIZE is for each worker: 8GiB, 500MB, or a share such as 0.8.
    """
    import asyncio

    import dask
    from distributed.config import get_loop_factory

    with dask_connection.errors_in_short():
        options["security"] = dask_connection.security("worker", tls_ca_file, tls_cert, tls_key)
        options["preload_argv"] = options["preload_argv"] or None
        with (
            dask.config.set({"distributed.worker.multiprocessing-method": multiprocessing_method}),
            asyncio.Runner(loop_factory=get_loop_factory()) as runner,
        ):
            runner.run(_serve(options))


async def _serve(options: dict[str, Any]) -> None:
    """Run the workers until the scheduler closes them, or a signal comes."""
    import asyncio

    from spanmem.cluster.cuda_worker import CUDAWorker

    workers = CUDAWorker(**options)
    stop = asyncio.Event()
    for number in signals.signals_to_handle():
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def work() -> None:
        await workers
        await workers.finished()

    working = asyncio.create_task(work())
    stopping = asyncio.create_task(stop.wait())
    await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    await workers.close(_CLOSING_SECONDS)
    if not stop.is_set():
        working.result()  # raises if a worker failed to start
