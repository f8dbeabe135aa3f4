"""Reading Parquet from an object store: few requests, several at a time, within the budget."""

import itertools
import secrets
import threading

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.io.filesystems.range_fetcher import coalesce
from spanmem.io.opening import open_parquet
from tests.io.faulty_proxy import FaultyProxy, Reply
from tests.io.parquet.kernels import kernels_from
from tests.io.sources import read_all, read_in_shares, tables_of

MiB = 1 << 20


@pytest.fixture(autouse=True, params=["pyarrow", "kernels"])
def decoder(request):
    with kernels_from(0 if request.param == "kernels" else 1 << 40):
        yield


class Bucket:
    """moto's S3 behind a proxy that records the requests."""

    def __init__(self, s3, proxy):
        self.proxy, self._direct = proxy, s3.system
        self.system = pafs.S3FileSystem(**s3.options | {"endpoint_override": proxy.endpoint})

    def put(self, table, **options):
        path = f"bucket/{secrets.token_hex(4)}.parquet"
        pq.write_table(table, path, filesystem=self._direct, **options)
        return path

    def size_of(self, path):
        return self._direct.get_file_info(path).size

    @property
    def requests(self):
        """The bytes that each request asked for."""
        return [asked_bytes(request) for request in self.proxy.requests]


def asked_bytes(request):
    first, last = request.headers.get("range", "bytes=1-0").removeprefix("bytes=").split("-")
    return int(last) - int(first) + 1


@pytest.fixture
def bucket(s3):
    with FaultyProxy(s3.port) as proxy:
        yield Bucket(s3, proxy)


def numbers(columns, rows):
    rng = np.random.default_rng(0)
    return pa.table({f"c{i}": rng.random(rows) for i in range(columns)})


DATA = numbers(50, 50_000)  # 20 MB


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["zstd", "snappy"])
def test_a_file_of_500_chunks_takes_a_few_requests(ctx, bucket, compression):
    path = bucket.put(DATA, row_group_size=5000, compression=compression, use_dictionary=False)
    assert read_all(ctx, open_parquet(path, filesystem=bucket.system)).equals(DATA)
    assert len(bucket.requests) <= 8
    assert sum(bucket.requests) < 1.02 * bucket.size_of(path)


def test_a_row_group_beyond_the_budget_is_fetched_once(tight, bucket):
    path = bucket.put(DATA, compression="zstd", use_dictionary=False)
    assert read_all(tight, open_parquet(path, filesystem=bucket.system)).equals(DATA)
    assert len(bucket.requests) <= 20 and max(bucket.requests) <= 2 * MiB
    assert sum(bucket.requests) < 1.02 * bucket.size_of(path)
    assert tight.stats().peak_host_bytes <= 16 * MiB


def test_only_the_chosen_columns_and_row_groups_are_fetched(ctx, bucket):
    data = DATA.append_column("row", [np.arange(len(DATA))])
    path = bucket.put(data, row_group_size=10_000, use_dictionary=False)
    names, test = ["c30", "c3", "c4"], pc.field("row") >= 29_000
    source = open_parquet(path, names, test, bucket.system)
    assert read_in_shares(ctx, source, 2).equals(data.filter(test).select(names))
    assert sum(bucket.requests) < 1.5 * MiB


@pytest.mark.slow
@pytest.mark.parametrize("group_rows", [5000, 50_000])
def test_requests_are_concurrent(tight, bucket, group_rows):
    """The first request for data is answered only once a second has come."""
    path = bucket.put(DATA, row_group_size=group_rows, use_dictionary=False)
    source = open_parquet(path, filesystem=bucket.system)
    arrivals, second, overlapped = itertools.count(), threading.Event(), []

    def hold_the_first(request):
        if asked_bytes(request) > 100_000:
            if next(arrivals) == 0:
                overlapped.append(second.wait(20))
            second.set()

    bucket.proxy.fault = hold_the_first
    assert sum(map(len, tables_of(tight, source))) == len(DATA) and overlapped == [True]


def test_a_request_that_fails_is_not_taken_for_damage(ctx, bucket):
    source = open_parquet(bucket.put(DATA[:5000]), filesystem=bucket.system)
    bucket.proxy.fail(1, Reply(403, "AccessDenied"), lambda request: asked_bytes(request) > 100_000)
    with pytest.raises(OSError, match="ACCESS_DENIED") as raised:
        read_all(ctx, source)
    assert not isinstance(raised.value, sm.DamagedData)


def test_a_reader_that_is_closed_early_stops_fetching(tight, bucket):
    path = bucket.put(DATA, row_group_size=1000, use_dictionary=False)
    tables = open_parquet(path, filesystem=bucket.system).read(tight, 4 * MiB)
    next(tables)
    tables.close()
    assert sum(bucket.requests) < 5 * MiB
    assert not [thread for thread in threading.enumerate() if "spanmem-fetch" in thread.name]


def test_large_pages_through_fsspec(tight):
    rng, system = np.random.default_rng(0), fsspec.filesystem("memory")
    data = pa.table({"bytes": [rng.bytes(8000) for _ in range(1500)], "row": range(1500)})
    path = f"/{secrets.token_hex(4)}.parquet"
    pq.write_table(data, path, filesystem=system)
    assert read_all(tight, open_parquet(path, filesystem=system)).equals(data)
    system.rm(path)


def test_near_ranges_are_joined_and_long_ones_cut():
    ranges = [(9 * MiB, 13 * MiB), (4, 100), (1000, 2000), (50, 60), (MiB, MiB)]
    starts, ends = np.array(ranges).T
    assert coalesce(starts, ends, 3 * MiB) == [(4, 2000), (9 * MiB, 11 * MiB), (11 * MiB, 13 * MiB)]
