"""``spanmem shuffle``"""

import json
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from spanmem.cli import dask_connection, signals
from spanmem.config import Settings, format_size, whole_number

if TYPE_CHECKING:
    from spanmem.launch.launchers.local import LocalLauncher

_LEAST_DEFAULT_PARTITIONS = 32
_DEFAULT_PARTITION_BYTES = 256 << 20
_RANKS_MODULES = "spanmem.query.shuffle_command", "spanmem.io.parquet.reader.source"


@dataclass(frozen=True)
class ShuffleSummary:
    """Peaks are the highest of any rank. The other bytes, and the phases, are totals."""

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
        return (
            f"{self.rows:,} rows into {self.partitions:,} partitions in {self.output}\n"
            f"  time         {self.seconds:.1f} s, {self.gb_per_s:.2f} GB/s "
            f"({self.ranks} {self.device} rank{'s' * (self.ranks > 1)})\n"
            f"  peak a rank  {peaks}\n"
            f"  spilled      {spills}"
        )


@click.command("shuffle")
@click.argument("source", metavar="IN")
@click.argument("target", metavar="OUT")
@click.option("--on", required=True, metavar="COL[,COL]", help="The key columns.")
@click.option("--partitions", type=int, help="Default: one for each 256 MiB, and at least 32.")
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
    from spanmem.launch.rendezvous.environment import read_launch_environment

    task = {name: options.pop(name) for name in ("partitions", "overwrite", "csv")}
    shuffle = partial(shuffle_files, source, target, on, before_commit=signals.ignore, **task)
    cluster = {name: options.pop(name) for name in ("scheduler", "scheduler_file")}
    summary: ShuffleSummary | None
    if any(cluster.values()):
        tls = {name: options.pop(name) for name in ("tls_ca_file", "tls_cert", "tls_key")}
        Settings.resolve(**options)
        with dask_connection.connect(**cluster, **tls) as client:
            summary = shuffle(client=client, **options)
    elif (size := read_launch_environment().size) > 1 and options["ranks"] in (None, size):
        from spanmem.cli.under_launcher import as_a_rank, resolved

        summary = as_a_rank(shuffle, target, options, {"IN": resolved(source), "--on": on})
    else:
        with _head_start(options) as waiting:
            summary = shuffle(waiting=waiting, **options)
    if summary:
        click.echo(json.dumps(asdict(summary)) if as_json else summary)


@contextmanager
def _head_start(settings: dict[str, Any]) -> Iterator["LocalLauncher | None"]:
    """The ranks' processes, so that they import while this one does and opens the input."""
    from spanmem.device.discovery import visible_cards
    from spanmem.launch.launchers.local import LocalLauncher

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy starts them, and they spin
    # The notice that there is no GPU must not come before a complaint about the arguments.
    on_gpu = Settings.resolve(**settings).device != "cpu"
    if on_gpu and not visible_cards():
        yield None
        return
    ahead = [*_RANKS_MODULES, *["cupy"] * on_gpu]
    processes = LocalLauncher(Settings.chosen(**settings), abrupt=True, ahead=ahead)
    try:
        yield processes
    finally:
        processes.stop(gently=False)


def shuffle_files(
    source: str,
    target: str,
    on: str,
    *,
    partitions: int | None = None,
    overwrite: bool = False,
    csv: Sequence[str] = (),
    before_commit: Callable[[], None] = lambda: None,
    run: Callable[..., list[Any]] | None = None,
    client: Any = None,
    waiting: "LocalLauncher | None" = None,
    **settings: Any,
) -> ShuffleSummary:
    """``run`` stands in for `run_watched` where the ranks exist already."""
    from rich.console import Console
    from rich.progress import Progress

    from spanmem.errors import DamagedData
    from spanmem.io.commit.disk import new_write_attempt
    from spanmem.io.commit.overwrite import OverwritePolicy
    from spanmem.io.filesystems.paths import locate
    from spanmem.io.listing.manifest import TABLE_FORMAT
    from spanmem.io.opening import open_any
    from spanmem.io.parquet.writer.columns import check_writable
    from spanmem.io.parquet.writer.folder import complete_manifest
    from spanmem.io.scan.source import Partitioning
    from spanmem.launch.session import run_watched
    from spanmem.query.shuffle_command import shuffle_on_rank
    from spanmem.shuffle.ownership import MAX_PARTITIONS
    from spanmem.table.kernels.hash import find_keys
    from spanmem.table.layout import PhysicalLayout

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
    with warnings.catch_warnings(record=True) as doubts:
        found = open_any(source, csv)
    for doubt in doubts:
        click.echo(f"spanmem: warning: {doubt.message}", err=True)
    label = locate(source).label
    keys = [on] if on in found.schema.names else [name.strip() for name in on.split(",")]
    find_keys(found.schema, PhysicalLayout(found.schema.types), keys, label)
    check_writable(found.schema)
    output = new_write_attempt(folder, OverwritePolicy(TABLE_FORMAT, overwrite, [found.listing]))
    if partitions is None:
        wanted = max(found.nbytes // _DEFAULT_PARTITION_BYTES, _LEAST_DEFAULT_PARTITIONS)
        partitions = min(wanted, MAX_PARTITIONS)

    console = Console(stderr=True)
    quiet = run is not None or not console.is_terminal
    run = run or partial(run_watched, client=client, waiting=waiting, **settings)
    with output, Progress(console=console, transient=True, disable=quiet) as bars:
        steps = {
            "read": bars.add_task("reading and partitioning", total=found.rows),
            "write": bars.add_task("writing", total=found.rows),
        }

        def advance(news: Any) -> None:
            bars.advance(steps[news.step], news.rows)

        results = run(advance, shuffle_on_rank, found, keys, partitions, output.staging, target)
        shares = [result.written for result in results]
        described = complete_manifest(output.staging, shares, Partitioning(tuple(keys), partitions))
        manifest = described.manifest
        if found.rows not in (None, manifest.rows):
            raise DamagedData(
                f"{label} had {found.rows:,} rows when it was opened, but gave {manifest.rows:,}; "
                "a file is damaged, or changed while it was read"
            )
        before_commit()
        output.publish(described)

    seconds, stats = time.perf_counter() - start, [result.stats for result in results]
    table_bytes = sum(result.table_bytes for result in results)
    return ShuffleSummary(
        output=target,
        rows=manifest.rows,
        partitions=partitions,
        ranks=len(results),
        device=results[0].device,
        seconds=seconds,
        table_bytes=table_bytes,
        gb_per_s=table_bytes / seconds / 1e9,
        peak_device_bytes=max(s.peak_device_bytes for s in stats),
        peak_host_bytes=max(s.peak_host_bytes for s in stats),
        spilled_to_host_bytes=sum(s.spilled_to_host_bytes for s in stats),
        spilled_to_disk_bytes=sum(s.spilled_to_disk_bytes for s in stats),
        sent_bytes=sum(s.sent_bytes for s in stats),
        seconds_by_phase={
            phase: sum(s.seconds.get(phase, 0) for s in stats) for t in stats for phase in t.seconds
        },
    )
