"""Writing to and reading from moto's S3 through a proxy that fails as S3 is documented to."""

import pickle
import re
import secrets
import threading
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs
import pytest

import spanmem as sm
from spanmem.io.filesystems import s3 as s3_module
from spanmem.io.filesystems import s3_upload
from spanmem.io.filesystems.object_stores import object_store
from spanmem.io.filesystems.s3 import RetryingS3FileSystem, S3Error
from spanmem.io.filesystems.s3_options import options_of
from spanmem.io.listing.manifest import PARQUET_NAME
from spanmem.io.parquet.writer.folder import ParquetFolderWriter
from spanmem.memory.pools.spill_folder import SpillFolder
from tests import samples, watch
from tests.io.faulty_proxy import CUT_THE_BODY, LOSE_THE_REPLY, FaultyProxy, Reply
from tests.io.folders import contents
from tests.store.arrays import host

pytestmark = pytest.mark.slow

MiB = 1 << 20
SLOW_DOWN, DENIED = Reply(503, "SlowDown"), Reply(403, "AccessDenied")
ALWAYS = 1 << 30
SMALL = pa.table({"k": [1, 2, 3]})


@pytest.fixture
def site(s3):
    """A new folder, reached through the proxy by ``system``."""
    with FaultyProxy(s3.port) as proxy:
        system = pafs.S3FileSystem(**s3.options | {"endpoint_override": proxy.endpoint})
        folder, direct = f"bucket/{secrets.token_hex(4)}", RetryingS3FileSystem.like(s3.system)

        def open_uploads():
            prefix = folder.removeprefix("bucket/")
            listed = direct.client.list_multipart_uploads(Bucket="bucket", Prefix=prefix)
            return listed.get("Uploads", [])

        yield SimpleNamespace(
            proxy=proxy,
            system=system,
            folder=folder,
            direct=direct,
            open_uploads=open_uploads,
            files=lambda: contents(s3, folder),
            write=lambda table: sm.from_arrow(table).write_parquet(folder, True, system),
            read=lambda: sm.read_parquet(folder, filesystem=system).collect(),
        )


@pytest.fixture(scope="module")
def large():
    """Three parts' worth of rows."""
    return samples.numbers(0, 600_000)


def is_part(number):
    return lambda request: bool(re.search(rf"partNumber={number}\b", request.path))


def is_start(request):
    return request.method == "POST" and "?uploads" in request.path


def is_completion(request):
    return request.method == "POST" and "uploadId" in request.path


def is_commit(request):
    return request.method == "PUT" and request.path.endswith(PARQUET_NAME)


def test_transient_faults_at_every_step_are_retried(ctx, site, large):
    proxy = site.proxy
    hits = [
        proxy.fail(4, SLOW_DOWN, is_part(2)),
        proxy.fail(1, Reply(400, "RequestTimeout"), is_part(1)),
        proxy.fail(1, LOSE_THE_REPLY, is_part(3)),
        proxy.fail(1, LOSE_THE_REPLY, is_start),
        proxy.fail(1, LOSE_THE_REPLY, is_completion),
        proxy.fail(1, Reply(200, "InternalError"), is_completion),
        proxy.fail(1, LOSE_THE_REPLY, is_commit),
        proxy.fail(1, Reply(409, "ConditionalRequestConflict"), is_commit),
        proxy.fail(2, SLOW_DOWN, lambda request: request.method == "DELETE"),
        proxy.fail(4, SLOW_DOWN, lambda request: "list-type" in request.path),
    ]
    site.write(large)
    assert all(hits) and len(site.files()) == 2 and site.open_uploads() == []
    hits = [
        proxy.fail(1, CUT_THE_BODY, lambda request: "range" in request.headers),
        proxy.fail(5, Reply(500, "InternalError"), lambda request: "range" in request.headers),
    ]
    assert site.read().equals(large) and all(hits)


def test_replies_that_take_four_seconds_are_waited_for(ctx, site):
    delayed = set()

    def slow_once(request):
        if "/part-" in request.path and request.method in {"PUT", "GET"} - delayed:
            delayed.add(request.method)
            time.sleep(4)

    site.proxy.fault = slow_once
    site.write(SMALL)
    on_the_part = [r.method for r in site.proxy.requests if "/part-" in r.path]
    assert (on_the_part.count("PUT"), on_the_part.count("GET")) == (1, 1)
    assert site.read().equals(SMALL)


def test_retries_back_off_and_last_a_minute(monkeypatch):
    from botocore.exceptions import ClientError

    pauses = []

    def request():
        raise ClientError({"ResponseMetadata": {"HTTPStatusCode": 503}}, "UploadPart")

    monkeypatch.setattr(s3_module, "time", SimpleNamespace(monotonic=lambda: sum(pauses)))
    with pytest.raises(S3Error, match="a request for s3://bucket/x failed"):
        s3_module.with_retries(request, "bucket/x", SimpleNamespace(wait=pauses.append))
    assert 60 <= sum(pauses) < 75 and pauses[:6] == sorted(pauses[:6]) and len(pauses) < 20


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["PUT", "GET"])
def test_an_outage_of_a_minute_is_outlasted(ctx, site, method):
    first = []

    def outage(request):
        if request.method == method and "/part-" in request.path:
            first.append(time.monotonic())
            return SLOW_DOWN if time.monotonic() < first[0] + 59.5 else None
        return None

    site.proxy.fault = outage
    site.write(SMALL)
    assert site.read().equals(SMALL) and len(first) > 5


@pytest.mark.parametrize("step", [is_part(2), is_completion, is_commit])
def test_a_failed_upload_is_aborted_and_the_old_output_stands(ctx, site, large, step):
    site.write(SMALL)
    before = site.files()
    hits = site.proxy.fail(ALWAYS, DENIED, step)
    with pytest.raises(OSError, match="AccessDenied"):
        site.write(large)
    assert len(hits) == 1 and site.open_uploads() == [] and site.files() == before


def test_a_job_that_fails_aborts_its_upload(ctx, site, large):
    def failing_rows(nbytes):
        yield sm.Table.from_arrow(large)
        raise ZeroDivisionError

    with (
        pytest.raises(ZeroDivisionError),
        ParquetFolderWriter(ctx, site.folder, False, site.system) as out,
    ):
        out.write(large.schema, [(None, failing_rows)], 4 * MiB)
    assert any(map(is_start, site.proxy.requests))
    assert site.open_uploads() == [] and site.files() == {}


def test_the_next_write_aborts_a_killed_jobs_uploads_and_no_others(ctx, site):
    site.direct.request("put_object", f"{site.folder}/_spanmem-draft-0123456789ab")
    for name in ("part-00000.0123456789ab.parquet", "another-tools"):
        site.direct.request("create_multipart_upload", f"{site.folder}/{name}")
    site.write(SMALL)
    assert [upload["Key"].rpartition("/")[2] for upload in site.open_uploads()] == ["another-tools"]


def test_a_failed_delete_after_the_commit_is_a_success(ctx, site, caplog):
    site.write(pa.table({"k": [0]}))
    site.proxy.fail(1, DENIED, lambda r: r.method == "DELETE" and "/part-" in r.path)
    site.write(SMALL)
    assert "could not be deleted" in caplog.text and len(site.files()) > 2
    assert site.read().equals(SMALL)
    site.write(SMALL)
    assert len(site.files()) == 2


def test_the_manifest_is_written_last_and_conditionally(ctx, site):
    for condition in ("if-none-match", "if-match"):
        site.write(SMALL)
        last_put = [r for r in site.proxy.requests if r.method == "PUT"][-1]
        assert is_commit(last_put) and condition in last_put.headers


def test_a_commit_that_another_overtakes_in_flight_is_refused(ctx, site):
    def overtake(request):
        if is_commit(request):
            site.direct.request("put_object", f"{site.folder}/{PARQUET_NAME}", Body=b"theirs")

    site.proxy.fault = overtake
    with pytest.raises(FileExistsError, match="another job wrote"):
        site.write(SMALL)
    assert site.files() == {PARQUET_NAME: b"theirs"}


def test_a_job_whose_upload_the_winner_aborts_is_told_that_it_lost(ctx, s3, site, large):
    def fault(request):
        if is_part(1)(request):
            sm.from_arrow(SMALL, ctx).write_parquet(site.folder, filesystem=s3.system)
            return Reply(404, "NoSuchUpload")
        return None

    site.proxy.fault = fault
    with pytest.raises(FileExistsError, match="another job wrote"):
        site.write(large)
    assert site.read().equals(SMALL) and len(site.files()) == 2 and not site.open_uploads()


def test_a_store_without_conditional_puts_is_written_all_the_same(ctx, site):
    hits = site.proxy.fail(1, Reply(501, "NotImplemented"), lambda r: "if-none-match" in r.headers)
    site.write(SMALL)
    assert hits and site.read().equals(SMALL)


def test_parts_grow_so_that_the_largest_object_fits():
    sizes = [s3_upload.part_bytes(number) for number in range(1, 10_001)]
    assert min(sizes) >= 5 * MiB and max(sizes) <= 5 << 30 and sum(sizes) >= 5 << 40


def test_a_file_of_more_equal_parts_than_are_allowed_is_uploaded(ctx, site, monkeypatch):
    """S3's limits are scaled down: 100 parts, of at least 1 KiB."""
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1024)
    monkeypatch.setattr(s3_upload, "MAX_PARTS", 100)
    monkeypatch.setattr(s3_upload, "PART_BYTES", 1024)
    site.proxy.fail(ALWAYS, Reply(400, "InvalidArgument"), is_part(101))
    table = samples.numbers(0, 20_000)
    site.write(table)
    assert site.read().equals(table) and table.nbytes > 500 * 1024


def test_parts_beyond_a_small_budget_wait_on_a_disk_or_are_refused(tight, site, large):
    site.write(large)
    assert site.read().equals(large)
    tight.runtime.memory.collect()
    no_disk = SpillFolder("/dev/shm", "there is no disk")
    with (
        mock.patch.object(tight.runtime.memory.disk, "folder", no_disk),
        pytest.raises(sm.DiskFull, match="there is no disk"),
    ):
        site.write(large[:200_000])
    assert site.open_uploads() == [] and site.read().equals(large)


def test_checkpoints_take_the_same_way(ctx, site):
    rows = np.random.default_rng(0).random((300_000, 8))
    hits = site.proxy.fail(2, SLOW_DOWN, is_part(2))
    with sm.DistTensor(rows.shape, "float64", location="cpu") as x:
        x.scatter(np.arange(len(rows)), rows)
        x.save(site.folder, filesystem=site.system)
    with sm.DistTensor.load(site.folder, filesystem=site.system) as x:
        assert np.array_equal(host(x.gather(np.arange(len(rows)))), rows) and hits


@pytest.mark.parametrize(
    ("megabytes", "budget", "megabytes_a_second"),
    [(160, 32, 50), pytest.param(600, 128, 10, marks=pytest.mark.exhaustive)],
)
def test_a_slow_store_holds_the_writer_back(site, tmp_path, megabytes, budget, megabytes_a_second):
    line, folder, system = threading.Lock(), site.folder, site.system

    def throttle(request):
        with line:
            time.sleep(request.nbytes / (megabytes_a_second * 1e6))

    def job(ctx, name, rows):
        def random_rows(table):
            seeds = table["seed"].to_arrow().to_pylist()
            made = (samples.numbers(seed, 31_250).to_batches()[0] for seed in seeds)
            return pa.RecordBatchReader.from_batches(schema, made)

        schema = samples.numbers(0, 0).schema
        ds = sm.from_arrow({"seed": range(rows // 31_250)}).map_batches(random_rows, schema)
        before = watch.resident()
        ds.shuffle("k", 2).write_parquet(f"{folder}/{name}", filesystem=system)
        return watch.resident("VmHWM") - before

    with sm.Session(ranks=1, device="cpu", host_memory=budget * MiB, spill_dir=tmp_path) as session:
        session.run(job, "warm-up", 62_500)
        site.proxy.fault = throttle
        (growth,) = session.run(job, "out", megabytes * 31_250)
    assert sum(request.nbytes for request in site.proxy.requests) > megabytes * 1e6
    assert growth < 2 * budget * MiB + 32 * MiB


def test_the_users_options_reach_both_clients(ctx, s3, site):
    system = pafs.S3FileSystem(
        **s3.options | {"endpoint_override": "127.0.0.1:9"},
        proxy_options=f"http://{site.proxy.endpoint}",
        default_metadata={"ACL": "bucket-owner-full-control"},
    )
    site.proxy.fault = lambda request: DENIED
    with pytest.raises(S3Error, match="AccessDenied"):
        object_store(pickle.loads(pickle.dumps(RetryingS3FileSystem.like(system)))).put(
            "bucket/x", b""
        )
    (request,) = site.proxy.requests
    assert request.path == "http://127.0.0.1:9/bucket/x"
    assert request.headers["x-amz-acl"] == "bucket-owner-full-control"
    assert "Credential=dummy/" in request.headers["authorization"]


def test_an_endpoint_that_pyarrow_would_not_use_is_not_written_to(monkeypatch):
    """No request is made."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    by_uri, _ = pafs.FileSystem.from_uri("s3://dummy:unsaid@bucket/x?region=us-east-1")
    by_options = pafs.S3FileSystem(access_key="dummy", secret_key="unsaid", region="us-east-1")
    assert RetryingS3FileSystem.like(by_uri).client.meta.endpoint_url == "http://127.0.0.1:9"
    assert (
        RetryingS3FileSystem.like(by_options).client.meta.endpoint_url == "https://s3.amazonaws.com"
    )


def test_a_role_is_assumed(s3, site, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"http://127.0.0.1:{s3.port}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "base")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "unsaid")
    role = {"role_arn": "arn:aws:iam::123456789012:role/writer", "session_name": "job"}
    options = options_of(site.system) | role | {"access_key": None, "secret_key": None}
    client = s3_module._make_client(
        options | {"connect_timeout": 9, "request_timeout": 9}, "us-east-1"
    )
    client.put_object(Bucket="bucket", Key="x")
    (request,) = site.proxy.requests
    assert "x-amz-security-token" in request.headers
    assert "Credential=base/" not in request.headers["authorization"]


def test_pyarrow_still_shows_every_option_of_its_file_system(s3):
    signature = pafs.S3FileSystem.__doc__.partition("\n")[0]
    keywords = set(re.findall(r"(\w+)(?:: \w+ )?= ?(?=[A-Z0-9])", signature)) - {"max_attempts"}
    options = options_of(s3.system)
    assert keywords - set(options) == {"retry_strategy"}
    assert options.items() >= s3.options.items() - {("scheme", "http")}
