"""Decompressing and verifying pages, against pyarrow's codecs and zlib's checksum."""

import gzip
import zlib

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanmem.io.parquet import enums
from spanmem.io.parquet.compression import decompression, nvcomp, snappy_blocks
from spanmem.io.parquet.compression.structs import (
    MALFORMED,
    NO_CHECKSUM,
    SLACK_BYTES,
    SOUND,
    STORED_PAGE,
    WRONG_CHECKSUM,
)
from spanmem.io.parquet.thrift.writer import varint
from spanmem.runtime import buffer_access
from spanmem.runtime.scalars import allocate_filled
from spanmem.runtime.work import run_operator

pytestmark = pytest.mark.kernels
UNTOUCHED = 0xEE


def decompressed(ctx, codec, pages, checksums=NO_CHECKSUM, max_bytes=1 << 26):
    """Return the output of each (stored bytes, stated size), or its verdict if that is not sound.

    Also check that nothing was written beyond a page's slack.
    """
    stored_sizes, sizes = np.array([(len(stored), nbytes) for stored, nbytes in pages]).T
    rooms = sizes + 2 * SLACK_BYTES + 1
    stored = np.frombuffer(b"".join(stored for stored, _ in pages) + bytes(SLACK_BYTES), np.uint8)
    source = buffer_access.copy_in(ctx.runtime, stored)

    def operation(work):
        target = allocate_filled(work, int(rooms.sum()), UNTOUCHED)
        table = work.host_array(len(pages), STORED_PAGE)
        table["stored"] = work.read(source) + stored_sizes.cumsum() - stored_sizes
        table["stored_bytes"] = stored_sizes
        table["level_bytes"] = table["verdict"] = 0
        table["checksum"] = checksums
        table["codec"] = codec
        table["target"] = target.address + rooms.cumsum() - rooms
        table["target_bytes"] = sizes
        codecs = set(table["codec"].tolist())
        verdicts = decompression.decompress(work, table, codecs, True, max_bytes, max_bytes)
        work.synchronize()
        return verdicts().tolist(), work.make_spillable(target)

    verdicts, target = run_operator(ctx.runtime, operation)
    outputs = np.split(buffer_access.to_host_array(ctx.runtime, target), rooms.cumsum()[:-1])
    assert all((output[-SLACK_BYTES:] == UNTOUCHED).all() for output in outputs)
    found = zip(verdicts, outputs, sizes, strict=True)
    return [
        output[:size].tobytes() if verdict == SOUND else verdict for verdict, output, size in found
    ]


def texts():
    """Noise, words, numbers that each repeat part of the one before, and one long run."""
    rng = np.random.default_rng(0)
    words = b"".join(rng.choice([b"final ", b"ironic ", b"deposits ", b"x"], 30_000))
    numbers = np.cumsum(rng.integers(1, 9, 20_000)).tobytes()
    noise = rng.bytes(70_000)
    return [
        b"a",
        words,
        numbers,
        noise,
        bytes(100_000),
        words[:999] + noise[:3000] + numbers[:9000],
    ]


@pytest.mark.parametrize("name", ["snappy", "zstd", "gzip"])
@pytest.mark.parametrize("max_bytes", [100_000, 1 << 26])
@pytest.mark.parametrize("on_host", [False, True])
def test_each_codec(ctx, monkeypatch, name, max_bytes, on_host):
    monkeypatch.setattr(ctx.runtime, "host_decompression", on_host)
    if on_host:
        monkeypatch.delattr(nvcomp, "decompress")
    pages = [(pa.compress(text, name, asbytes=True), len(text)) for text in texts()]
    checksums = [zlib.crc32(stored) for stored, _ in pages]
    assert decompressed(ctx, getattr(enums, name.upper()), pages, checksums, max_bytes) == texts()


def test_checksums_of_all_small_sizes_and_alignments(ctx):
    noise = np.random.default_rng(0).bytes(100_000)
    pages = [(noise[:nbytes], 0) for nbytes in (*range(40), 255, 256, 257, 65_537, 100_000)]
    checksums = np.array([zlib.crc32(stored) for stored, _ in pages])
    assert set(decompressed(ctx, enums.UNCOMPRESSED, pages, checksums)) == {b""}
    assert set(decompressed(ctx, enums.UNCOMPRESSED, pages, checksums ^ 4)) == {WRONG_CHECKSUM}


def literal(data, length_bytes):
    if not length_bytes:
        return bytes([len(data) - 1 << 2]) + data
    return bytes([59 + length_bytes << 2]) + (len(data) - 1).to_bytes(length_bytes, "little") + data


def copy(distance, length, distance_bytes):
    if distance_bytes == 1:
        return bytes([distance >> 8 << 5 | length - 4 << 2 | 1, distance & 255])
    tag = length - 1 << 2 | (2 if distance_bytes == 2 else 3)
    return bytes([tag]) + distance.to_bytes(distance_bytes, "little")


@settings(max_examples=25)
@given(seed=st.integers(0, 1000), copy_share=st.sampled_from([0.1, 0.6, 0.99]))
def test_snappy_that_no_usual_writer_makes(ctx, seed, copy_share):
    """It has every form of element, and copies that reach across blocks of 64 KiB."""
    rng = np.random.default_rng(seed)
    elements, nbytes = [literal(b"ab", 0)], 2
    for _ in range(3000):
        if rng.random() < copy_share:
            distance = int(rng.integers(1, min(nbytes, rng.choice([3, 2000, 1 << 20])) + 1))
            length = int(rng.integers(1, 65))
            forms = [4, *[2] * (distance < 1 << 16), *[1] * (distance < 2048 and 4 <= length < 12)]
            elements.append(copy(distance, length, int(rng.choice(forms))))
        else:
            length = int(
                rng.choice([1, 5, 60, 256, 1500, 20_000], p=[0.5, 0.4, 0.08, 0.01, 0.009, 0.001])
            )
            fewest = 0 if length <= 60 else 1 if length <= 256 else 2
            elements.append(literal(rng.bytes(length), int(rng.integers(fewest, 5))))
        nbytes += length
    stored = varint(nbytes) + b"".join(elements)
    wanted = pa.decompress(stored, nbytes, "snappy", asbytes=True)
    assert decompressed(ctx, enums.SNAPPY, [(stored, nbytes)]) == [wanted]


def test_damaged_snappy_is_refused_or_read_as_pyarrow_reads_it(ctx):
    text, rng = texts()[-1], np.random.default_rng(0)
    whole = pa.compress(text, "snappy", asbytes=True)
    pages = [whole[:end] for end in rng.integers(0, len(whole), 100)]
    for bit in rng.integers(16, 8 * len(whole), 2000):  # after the stated size
        pages.append(bytearray(whole))
        pages[-1][bit // 8] ^= 1 << bit % 8

    def by_pyarrow(stored):
        try:
            return pa.decompress(stored, len(text), "snappy", asbytes=True)
        except OSError:
            return MALFORMED

    found = decompressed(ctx, enums.SNAPPY, [(bytes(stored), len(text)) for stored in pages])
    assert found == list(map(by_pyarrow, pages))
    assert 500 < found.count(MALFORMED) < 2000


def test_a_page_with_wrong_or_unusual_framing_never_reaches_nvcomp(ctx, monkeypatch):
    monkeypatch.delattr(nvcomp, "decompress")
    text = texts()[1]
    for codec, name in ((enums.ZSTD, "zstd"), (enums.GZIP, "gzip")):
        whole = pa.compress(text, name, asbytes=True)
        damaged = [whole[:-1], whole[: len(whole) // 2], b"?" + whole[1:], whole[:3]]
        pages = [(stored, len(text)) for stored in damaged]
        pages += [(whole, len(text) - 1), (whole, len(text) + 1)]
        assert decompressed(ctx, codec, pages) == [MALFORMED] * 6
        assert decompressed(ctx, codec, [(2 * whole, 2 * len(text))]) == [2 * text]
        assert decompressed(ctx, codec, [(whole, len(text))], checksums=1) == [WRONG_CHECKSUM]

    plain_header = gzip.compress(text)
    named = plain_header[:3] + b"\x08" + plain_header[4:10] + b"name\0" + plain_header[10:]
    assert decompressed(ctx, enums.GZIP, [(named, len(text))]) == [text]


def test_a_gzip_page_of_two_members_beside_one_of_one(ctx):
    text = texts()[1]
    member = gzip.compress(text)
    pages = [(member, len(text)), (2 * member, 2 * len(text))]
    assert decompressed(ctx, enums.GZIP, pages) == [text, 2 * text]


def test_the_checksum_that_ends_a_gzip_member_is_verified(ctx):
    text = texts()[1]
    stored = bytearray(gzip.compress(text))
    stored[-8] ^= 1
    assert decompressed(ctx, enums.GZIP, [(bytes(stored), len(text))]) == [MALFORMED]


@pytest.mark.parametrize("max_stored_bytes", [80_000, 1 << 20])
def test_a_snappy_stream_is_cut_between_its_blocks(max_stored_bytes):
    text = b"".join(texts())
    stored = pa.compress(text, "snappy", asbytes=True).removeprefix(varint(len(text)))
    pieces = []
    while stored:
        remaining = len(text) - sum(map(len, pieces))
        used, made = snappy_blocks.whole_blocks(stored[:max_stored_bytes], remaining, 200_000)
        assert 0 < made <= 200_000
        pieces.append(pa.decompress(varint(made) + stored[:used], made, "snappy", asbytes=True))
        stored = stored[used:]
    assert b"".join(pieces) == text
