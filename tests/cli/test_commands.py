import json
import os
import pty
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from spanmem.cli import tpch
from spanmem.io.listing.manifest import Manifest, PartitionKey
from tests import oracle, samples, watch

SPANMEM = [sys.executable, "-m", "spanmem"]
MiB = 1 << 20
needs_tpch = pytest.mark.skipif(not tpch.generator(), reason="tpchgen-cli is not installed")


def spanmem(*arguments, **options):
    return subprocess.run(
        [*SPANMEM, *map(str, arguments)], capture_output=True, text=True, **options
    )


def parts_in(folder):
    return {int(path.stem[5:]): pq.read_table(path) for path in folder.glob("part-*.parquet")}


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    """128 MB of random integers."""
    path = tmp_path_factory.mktemp("big") / "big.parquet"
    pq.write_table(
        samples.numbers(0, 4_000_000), path, row_group_size=100_000, use_dictionary=False
    )
    return path


@pytest.mark.slow
def test_only_a_cpu_rank_imports_numba(device, big, tmp_path):
    options = "--on", pq.read_schema(big).names[0], "--ranks", 1, "--device", device
    listing_imports = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}  # which the rank inherits
    done = spanmem("shuffle", big, tmp_path / "out", *options, env=listing_imports)
    assert done.returncode == 0, done.stderr
    imported = [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]
    assert imported.count("pyarrow.lib") == 2
    assert imported.count("numba.extending") == (1 if device == "cpu" else 0)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_files_to_files(device, ranks, tmp_path):
    types = [
        pa.string(),
        pa.int32(),
        pa.list_(pa.float64()),
        pa.decimal128(20, 3),
        pa.string_view(),
    ]
    pq.write_table(samples.table(0, types, 3000), tmp_path / "in.parquet", row_group_size=500)
    options = ["--on", "c0,c1", "--partitions", 5, "--ranks", ranks, "--device", device, "--json"]
    done = spanmem("shuffle", "in.parquet", "out/", *options, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    summary, found = json.loads(done.stdout), parts_in(tmp_path / "out")
    assert (summary["rows"], summary["ranks"], summary["device"]) == (3000, ranks, device)
    oracle.assert_partitioned(found, pq.read_table(tmp_path / "in.parquet"), ["c0", "c1"], 5)
    manifest = Manifest.read(tmp_path / "out")
    assert manifest.keys == [PartitionKey("c0", "string"), PartitionKey("c1", "int32")]
    assert [part.rows for part in manifest.files] == [len(found[p]) for p in range(5)]
    assert sorted(os.listdir(tmp_path)) == ["in.parquet", "out"]


@pytest.mark.slow
def test_the_output_has_the_compression_that_is_asked_for(device, big, tmp_path):
    options = ["--on", "k", "--partitions", 2, "--device", device, "--compression", "zstd"]
    assert spanmem("shuffle", big, tmp_path / "out", *options).returncode == 0
    metadata = pq.read_metadata(tmp_path / "out/part-00001.parquet")
    assert metadata.row_group(0).column(0).compression == "ZSTD"
    assert sum(map(len, parts_in(tmp_path / "out").values())) == 4_000_000


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in.arrow", "in.jsonl", "in.csv.gz"])
def test_other_formats(device, name, tmp_path):
    data = pa.table({"k": np.arange(20_000) % 77, "s": [f"a,\n{i}" for i in range(20_000)]})
    frame, path = data.to_pandas(), tmp_path / name
    if name == "in.arrow":
        feather.write_feather(data, path, chunksize=3000)
    elif name == "in.jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_csv(path, sep=";", index=False)
    options = ["--on", "k", "--partitions", 3, "--ranks", 2, "--device", device]
    done = spanmem("shuffle", name, "out", *options, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    oracle.assert_partitioned(parts_in(tmp_path / "out"), data, ["k"], 3)


@pytest.mark.slow
def test_other_readers_open_the_output_and_it_can_be_shuffled_in_place(tmp_path):
    duckdb, polars, dask = map(pytest.importorskip, ["duckdb", "polars", "dask.dataframe"])
    data = pa.table({"k": [1, 2, 3], "s": pa.array(["a", None, "c"], pa.string_view())})
    pq.write_table(data, tmp_path / "in.parquet")
    out = str(tmp_path / "out")
    assert spanmem("shuffle", tmp_path / "in.parquet", out, "--on", "k").returncode == 0
    assert len(os.listdir(out)) == 33
    done = spanmem("shuffle", out, out, "--on", "s", "--partitions", 8, "--overwrite")
    assert done.stdout.startswith("3 rows into 8 partitions") and len(os.listdir(out)) == 9
    for table in [
        pq.read_table(out),
        polars.read_parquet(out).to_arrow(),
        duckdb.read_parquet(out).to_arrow_table(),
        pa.table(dask.read_parquet(out).compute().reset_index(drop=True)),
    ]:
        assert sorted(table.to_pylist(), key=lambda row: row["k"]) == data.to_pylist()


@pytest.mark.slow
def test_the_options_of_csv_answer_its_refusals(tmp_path):
    (tmp_path / "in.csv").write_text("k;qty\n1;1.200\n;\n2;5\n")
    command = ["shuffle", "in.csv", "out", "--on=k", "--partitions=1", "--device=cpu"]
    assert "keep_empty_rows" in spanmem(*command, cwd=tmp_path).stderr
    spanmem(*command, "--csv", "keep_empty_rows=False", "--csv", "decimal=,", cwd=tmp_path)
    assert parts_in(tmp_path / "out")[0].to_pydict() == {"k": [1, 2], "qty": [1200, 5]}


@pytest.mark.slow
def test_an_empty_input_keeps_its_schema(tmp_path):
    empty = samples.numbers(0, 0)
    pq.write_table(empty, tmp_path / "in.parquet")
    spanmem(
        "shuffle", "in.parquet", "out", "--on", "k", "--partitions", 2, "--ranks", 3, cwd=tmp_path
    )
    assert parts_in(tmp_path / "out") == {0: empty, 1: empty}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.parquet new --on k", "there is no file or folder 'missing.parquet'"),
        ("*.none new --on k", "there are no data files in '*.none'"),
        ("good.parquet new --on k,user", "no column 'user' in good.parquet; it has k, nested"),
        ("good.parquet new --on nested", "'nested' cannot be a key"),
        ("cut.parquet new --on k", "cut.parquet is cut off, damaged or not Parquet"),
        ("[go]*.parquet new --on k", "'k' is int64 in good.parquet but string in other.parquet"),
        ("ragged.csv new --on k", "ragged.csv, line 4: '5' has 1 field, but the table has 2"),
        ("good.parquet new --on k --host-memory lots", "'lots' is not a size"),
        ("good.parquet new --on k --device-memory=-1GiB", "'-1GiB' is not a size"),
        ("good.parquet new --on k --host-memory 100kB", "too small to work in"),
        ("good.parquet new --on k --partitions 1000001", "from 1 to 1,000,000, not 1,000,001"),
        ("good.parquet new --on k --ranks 0", "must be from 1"),
        ("good.parquet new --on k --spill-dir good.parquet", "cannot spill to"),
        ("ragged.csv new --on k --csv sep=;", "is not NAME=VALUE, with one of separator"),
        ("good.parquet old --on k", "old exists already"),
        ("good.parquet cut.parquet --on k --overwrite", "cut.parquet is a file"),
        ("good.parquet cut.parquet/new --on k", "cannot write in"),
        ("[go][lo]*[dt]* old --on k --overwrite", "but is not that input"),
        ("~nobody-at-all/x new --on k", "there is no file or folder"),
        ("old/kept.parquet old --on k --overwrite", "but is not that input"),
    ],
)
def test_bad_input(tmp_path, arguments, cause):
    (tmp_path / "old").mkdir()
    for name, key in [("good", 1), ("other", "one"), ("old/kept", 1)]:
        pq.write_table(pa.table({"k": [key], "nested": [[1]]}), tmp_path / f"{name}.parquet")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "good.parquet").read_bytes()[:-20])
    (tmp_path / "ragged.csv").write_text("k,v\n1,2\n3,4\n5\n")
    before = snapshot(tmp_path)
    done = spanmem("shuffle", *arguments.split(), "--device", "cpu", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert cause in done.stderr
    assert snapshot(tmp_path) == before


@pytest.fixture
def replacing(big, tmp_path, device):
    """Arguments that replace an existing output. Afterwards it must be as it was."""
    (tmp_path / "out").mkdir()
    (tmp_path / "spill").mkdir()
    pq.write_table(pa.table({"kept": [1]}), tmp_path / "out" / "old.parquet")
    before = snapshot(tmp_path)
    options = f"--on k --ranks 2 --overwrite --device {device} --device-memory 16MiB --partitions 4"
    yield ["shuffle", big, tmp_path / "out", "--spill-dir", tmp_path / "spill", *options.split()]
    assert snapshot(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "folder"), [("16MiB", "/spill"), ("1GiB", "")])
def test_a_full_disk(replacing, tmp_path, budget, folder):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (32 * MiB, 32 * MiB))

    done = spanmem(*replacing, "--host-memory", budget, "--partitions", 2, preexec_fn=limit_files)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"{tmp_path}{folder} is full" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["start", "writing"])
@pytest.mark.parametrize("fault", ["ctrl-c", "killed rank"])
def test_stopping_part_way(replacing, tmp_path, fault, moment):
    command = [*SPANMEM, *replacing, "--host-memory", "16MiB"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as main:
        watch.until(lambda: len(psutil.Process(main.pid).children()) == 2, "the ranks")
        ranks = sorted(child.pid for child in psutil.Process(main.pid).children())
        if moment == "writing":
            watch.until(lambda: list(tmp_path.glob(".*/part-*")), "the first file")
        if fault == "ctrl-c":
            os.killpg(main.pid, signal.SIGINT)
        else:
            os.kill(ranks[1], signal.SIGKILL)
        message = main.communicate()[1]
    wanted = (130, "interrupted") if fault == "ctrl-c" else (1, "rank 1 was killed by signal 9")
    assert main.returncode == wanted[0]
    assert message.startswith(f"spanmem: {wanted[1]}") and message.count("\n") == 1
    assert not any(map(watch.alive, ranks))


def test_ctrl_c_is_not_lost_where_its_exception_is_swallowed():
    program = """if True:
        import signal, threading
        from spanmem.cli import signals
        signals.raise_on_stop_signals()
        try:
            signal.raise_signal(signal.SIGINT)
        except BaseException:
            pass
        try:
            threading.Event().wait(60)
        except signals.StoppedBySignal:
            signal.raise_signal(signal.SIGTERM)
            signals.ignore()
            print("cleaned up")
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("cleaned up\n", "")


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(big, tmp_path):
    ours, theirs = pty.openpty()
    command = [*SPANMEM, "shuffle", big, tmp_path / "out", "--on", "k", "--device", "cpu"]
    shown = b""
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"}
    ):
        os.close(theirs)
        with suppress(OSError):
            while text := os.read(ours, 65536):
                shown += text
    os.close(ours)
    for words in (b"reading and partitioning", b"100%", b"4,000,000 rows", b"GB/s", b"spilled"):
        assert words in shown


@needs_tpch
@pytest.mark.exhaustive
def test_resident_memory_does_not_grow_with_the_input(tmp_path):
    def peak(scale):
        source, highest = tpch.make_lineitem(tmp_path / str(scale), scale), 0
        options = ["--on=l_orderkey", "--ranks=2", "--device=cpu", "--host-memory=32MiB"]
        with psutil.Popen(
            [*SPANMEM, "shuffle", source, tmp_path / f"{scale}.out", *options]
        ) as main:
            while main.poll() is None:
                with suppress(psutil.Error, OSError, TypeError):  # a rank that has just ended
                    highest = max(
                        highest, *(watch.resident("VmHWM", r.pid) for r in main.children())
                    )
                time.sleep(0.02)
        assert main.returncode == 0
        return highest

    peak(0.01)  # compiling kernels takes memory of its own
    small, large = peak(0.1), peak(1)
    assert 32 * MiB < large < 32 * MiB + 500e6
    assert large < small + 50 * MiB


@pytest.mark.slow
@needs_tpch
def test_the_demo_spills_and_checks_itself(device):
    done = spanmem("demo", "--scale", "0.1", "--device", device)
    assert done.returncode == 0, done.stderr
    assert "MiB to disk" in done.stdout and done.stdout.count("Checked against pyarrow") == 2


@pytest.mark.slow
def test_the_demos_check_finds_wrong_output(tmp_path):
    from spanmem.cli.demo import check

    pq.write_table(pa.table({"l_orderkey": np.arange(100) // 2}), tmp_path / "in.parquet")
    spanmem("shuffle", "in.parquet", "out", "--on", "l_orderkey", "--partitions", 2, cwd=tmp_path)
    check(tmp_path / "in.parquet", tmp_path / "out")
    part = tmp_path / "out/part-00001.parquet"
    for kept, complaint in [(2, "missing"), (1, "wrong rows")]:
        pq.write_table(pq.read_table(part)[kept:], part)
        with pytest.raises(Exception, match=complaint):
            check(tmp_path / "in.parquet", tmp_path / "out")


@pytest.mark.slow
def test_doctor(device, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    done = spanmem("doctor", env=os.environ | hidden)
    assert done.returncode == 0
    assert f"{device} ranks shuffled a table" in done.stdout
    (tmp_path / "file").touch()
    done = spanmem("doctor", env=os.environ | {"SPANMEM_SPILL_DIR": str(tmp_path / "file")})
    assert done.returncode == 1 and "FAIL spill folder" in done.stdout
