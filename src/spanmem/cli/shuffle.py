"""``spanmem shuffle`` partitions files by key into a folder of Parquet files.

This is the caller's side, which opens the input and commits the output. Each rank's side is
`spanmem.query.shuffle_command`.
"""

import json
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from spanmem.cli import dask_connection, signals
from spanmem.config import Settings, format_size, whole_number

if TYPE_CHECKING:
    from spanmem.launch.launchers.local import LocalLauncher
    from spanmem.query.shuffle_command import ShuffleProgress, ShuffleRankResult

_LEAST_DEFAULT_PARTITIONS = 32
_DEFAULT_PARTITION_BYTES = 256 << 20
_RANK_MODULES = "spanmem.query.shuffle_command", "spanmem.io.parquet.reader.source"


@dataclass(frozen=True)
class ShuffleSummary:
    """What the command prints. The fields are the keys of --json.

    Peaks are the highest of any rank. The other bytes, and the phases, are totals.
    """

    output: str
    rows: int
    partitions: int
    ranks: int
    device: str
    seconds: float
    table_bytes: int
    gb_per_s: float
    peak_device_bytes: int
    peak_host_bytes: int
    spilled_to_host_bytes: int
    spilled_to_disk_bytes: int
    sent_bytes: int
    seconds_by_phase: dict[str, float]

    def __str__(self) -> str:
        peaks = f"{format_size(self.peak_host_bytes)} host"
        spills = f"{format_size(self.spilled_to_disk_bytes)} to disk"
        if self.device == "cuda":
            peaks = f"{format_size(self.peak_device_bytes)} device, {peaks}"
            spills = f"{format_size(self.spilled_to_host_bytes)} to host, {spills}"
        plural = "s" if self.ranks > 1 else ""
        return (
            f"{self.rows:,} rows into {self.partitions:,} partitions in {self.output}\n"
            f"  time         {self.seconds:.1f} s, {self.gb_per_s:.2f} GB/s "
            f"({self.ranks} {self.device} rank{plural})\n"
            f"  peak a rank  {peaks}\n"
            f"  spilled      {spills}"
        )


@click.command("shuffle")
@click.argument("source", metavar="IN")
@click.argument("target", metavar="OUT")
@click.option("--on", required=True, metavar="COL[,COL]", help="The key columns.")
@click.option("--partitions", type=int, help="Default: one for each 256 MiB, and at least 32.")
@click.option(
    "--compression",
    type=click.Choice(["snappy", "zstd", "none"]),
    default="snappy",
    help="Default: snappy.",
)
@click.option("--ranks", type=int, help="Default: one a GPU, one on a CPU, or one a worker.")
@click.option("--device", type=click.Choice(["auto", "cuda", "cpu"]), help="Default: auto.")
@click.option("--device-memory", metavar="SIZE", help="A rank's GPU budget: 8GiB, or a share, 0.8.")
@click.option("--host-memory", metavar="SIZE", help="A rank's host budget.")
@click.option("--spill-dir", metavar="FOLDER", help="Default: the temporary folder.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster's workers.")
@dask_connection.connection_options
@click.option("--overwrite", is_flag=True, help="Replace OUT, once the new one is whole.")
@click.option("--csv", multiple=True, metavar="NAME=VALUE", help="An option of read_csv, for IN.")
@click.option("--profile", metavar="FILE", help="Write a trace of all ranks, for `spanmem report`.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def command(source: str, target: str, on: str, as_json: bool, **options: Any) -> None:
    """Bring the rows with equal keys into the same file.

    IN is a file, a folder (Hive partitions too) or a quoted glob, of Parquet, Arrow IPC, JSON Lines
    or CSV. OUT is a new folder with a Parquet file for each partition, which appears whole or not
    at all. Either may be a URI, such as s3://bucket/folder.

    Under torchrun, mpiexec, srun or `spanmem run`, the launcher's processes are the ranks. Ranks on
    several hosts must all see IN and OUT at the same paths.
    """
    shuffle_options = _pop_options(options, "partitions", "compression", "overwrite", "csv")
    shuffle = partial(
        shuffle_files, source, target, on, before_commit=signals.ignore, **shuffle_options
    )
    cluster = _pop_options(options, "scheduler", "scheduler_file")
    summary: ShuffleSummary | None
    if any(cluster.values()):
        tls = _pop_options(options, "tls_ca_file", "tls_cert", "tls_key")
        Settings.resolve(**options)  # refuse bad settings before connecting
        with dask_connection.connect(**cluster, **tls) as client:
            summary = shuffle(client=client, **options)
    elif _uses_launcher_ranks(options["ranks"]):
        from spanmem.cli.under_launcher import real_path, run_on_launcher_ranks

        shared_arguments = {"IN": real_path(source), "--on": on}
        summary = run_on_launcher_ranks(shuffle, target, options, shared_arguments)
    else:
        with _prestart_ranks(options) as prestarted:
            summary = shuffle(prestarted=prestarted, **options)
    if summary:
        click.echo(json.dumps(asdict(summary)) if as_json else summary)


def _pop_options(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names}


def _uses_launcher_ranks(ranks: int | None) -> bool:
    """Return whether this is one of a launcher's several processes, and --ranks agrees."""
    from spanmem.launch.rendezvous.environment import read_launch_environment

    size = read_launch_environment().size
    return size > 1 and ranks in (None, size)


@contextmanager
def _prestart_ranks(settings: dict[str, Any]) -> Iterator["LocalLauncher | None"]:
    """Start the ranks' processes now, so that they import while this one opens the input."""
    from spanmem.device.discovery import nvml_started, visible_devices
    from spanmem.launch.launchers.local import LocalLauncher

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy starts them, and they spin
    wants_gpu = Settings.resolve(**settings).device != "cpu"
    preimport = [*_RANK_MODULES, "cupy"] if wants_gpu else _RANK_MODULES
    launcher = None
    with ExitStack() as stack:
        with nvml_started() if wants_gpu else nullcontext():
            # The notice that there is no GPU must not come before a complaint about the arguments.
            if not wants_gpu or visible_devices():
                chosen = Settings.explicit(**settings)
                launcher = LocalLauncher(chosen, always_kill=True, preimport=preimport)
                stack.callback(launcher.stop, gently=False)
        yield launcher


def shuffle_files(
    source: str,
    target: str,
    on: str,
    *,
    partitions: int | None = None,
    compression: str = "snappy",
    overwrite: bool = False,
    csv: Sequence[str] = (),
    before_commit: Callable[[], None] = lambda: None,
    run: Callable[..., list[Any]] | None = None,
    client: Any = None,
    prestarted: "LocalLauncher | None" = None,
    **settings: Any,
) -> ShuffleSummary:
    """Shuffle the files at ``source`` into the folder ``target``, and commit it.

    The ranks are new processes, those that were ``prestarted``, or a Dask ``client``'s workers.
    Where they exist already, ``run`` takes the place of `run_with_progress`.
    """
    from spanmem.errors import DamagedData
    from spanmem.io.commit.committer import new_write_attempt
    from spanmem.io.commit.overwrite import OverwritePolicy
    from spanmem.io.filesystems.paths import locate
    from spanmem.io.listing.manifest import TABLE_FORMAT
    from spanmem.io.listing.partitioning import Partitioning
    from spanmem.io.opening import open_any
    from spanmem.io.parquet.writer.columns import check_writable
    from spanmem.io.parquet.writer.folder import complete_manifest
    from spanmem.launch.session import run_with_progress
    from spanmem.query.shuffle_command import shuffle_on_rank
    from spanmem.shuffle.ownership import MAX_PARTITIONS
    from spanmem.table.layout import PhysicalLayout
    from spanmem.table.schemas import find_keys

    start = time.perf_counter()
    profile = Settings.resolve(**settings).profile
    if partitions is not None:
        whole_number("--partitions", partitions, 1, MAX_PARTITIONS)
    folder = locate(target)
    if not overwrite:  # refuse an OUT that exists before a long look at the input
        new_write_attempt(folder, OverwritePolicy(TABLE_FORMAT, overwrite))
    if folder.system:
        target = folder.label  # a URI may hold a secret
    if profile and locate(profile).path_from(folder):
        raise ValueError(f"the trace {profile} would be replaced with {target}; put it elsewhere")

    with warnings.catch_warnings(record=True) as caught:
        files = open_any(source, csv)
    for warning in caught:
        click.echo(f"spanmem: warning: {warning.message}", err=True)
    source_label = locate(source).label
    # A column's own name may have a comma in it.
    keys = [on] if on in files.schema.names else [name.strip() for name in on.split(",")]
    find_keys(files.schema, PhysicalLayout(files.schema.types), keys, source_label)
    check_writable(files.schema)
    output = new_write_attempt(folder, OverwritePolicy(TABLE_FORMAT, overwrite, [files.listing]))
    if partitions is None:
        wanted = max(files.nbytes // _DEFAULT_PARTITION_BYTES, _LEAST_DEFAULT_PARTITIONS)
        partitions = min(wanted, MAX_PARTITIONS)

    reports_progress = run is None
    run = run or partial(run_with_progress, client=client, prestarted=prestarted, **settings)
    with output, _progress_bars(files.rows, enabled=reports_progress) as on_progress:
        arguments = files, keys, partitions, output.staging, target, compression
        results = run(on_progress, shuffle_on_rank, *arguments)
        written = [result.written for result in results]
        completed = complete_manifest(
            output.staging, written, Partitioning(tuple(keys), partitions)
        )
        rows = completed.manifest.rows
        if files.rows not in (None, rows):
            raise DamagedData(
                f"{source_label} had {files.rows:,} rows when it was opened, but gave {rows:,}; "
                "a file is damaged, or changed while it was read"
            )
        before_commit()
        output.publish(completed)
    return _summarise(results, target, rows, partitions, time.perf_counter() - start)


@contextmanager
def _progress_bars(
    total_rows: int | None, *, enabled: bool
) -> Iterator[Callable[["ShuffleProgress"], None]]:
    """Show a bar for reading and one for writing, on a terminal, and yield what advances them."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    hidden = not (enabled and console.is_terminal)
    with Progress(console=console, transient=True, disable=hidden) as bars:
        steps = {
            "read": bars.add_task("reading and partitioning", total=total_rows),
            "write": bars.add_task("writing", total=total_rows),
        }
        yield lambda progress: bars.advance(steps[progress.step], progress.rows)


def _summarise(
    results: "list[ShuffleRankResult]", output: str, rows: int, partitions: int, seconds: float
) -> ShuffleSummary:
    stats = [result.stats for result in results]
    table_bytes = sum(result.table_bytes for result in results)
    seconds_by_phase: dict[str, float] = {}
    for rank in stats:
        for phase, phase_seconds in rank.seconds.items():
            seconds_by_phase[phase] = seconds_by_phase.get(phase, 0) + phase_seconds
    return ShuffleSummary(
        output=output,
        rows=rows,
        partitions=partitions,
        ranks=len(results),
        device=results[0].device,
        seconds=seconds,
        table_bytes=table_bytes,
        gb_per_s=table_bytes / seconds / 1e9,
        peak_device_bytes=max(rank.peak_device_bytes for rank in stats),
        peak_host_bytes=max(rank.peak_host_bytes for rank in stats),
        spilled_to_host_bytes=sum(rank.spilled_to_host_bytes for rank in stats),
        spilled_to_disk_bytes=sum(rank.spilled_to_disk_bytes for rank in stats),
        sent_bytes=sum(rank.sent_bytes for rank in stats),
        seconds_by_phase=seconds_by_phase,
    )
