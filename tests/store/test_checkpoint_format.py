"""The layers under a checkpoint that need no store."""

import io

import numpy as np
import pytest

import spanmem as sm
from spanmem.io.filesystems.paths import locate
from spanmem.store.files.checkpoints import checksums
from spanmem.store.files.checkpoints.checksums import BLOCK_BYTES
from spanmem.store.files.checkpoints.manifest import (
    CheckpointColumn,
    CheckpointFile,
    CheckpointManifest,
)
from spanmem.store.files.formats.casting import cast
from spanmem.store.kernels.dtypes import BFLOAT16
from tests.store.file_checks import sample


def test_a_range_needs_only_its_own_blocks(tmp_path):
    data, sink = sample((3 * BLOCK_BYTES + 5,), "uint8"), io.BytesIO()
    writer = checksums.ChecksumWriter(sink)
    for piece in np.split(data, [0, 7, BLOCK_BYTES, 3 * BLOCK_BYTES - 1]):
        writer.write(piece)
    checksum = writer.finish()
    sink.getbuffer()[BLOCK_BYTES] ^= 1
    (tmp_path / "a").write_bytes(sink.getvalue())
    reader = checksums.ChecksumReader(locate(tmp_path / "a"), len(data), checksum)
    for start, stop in [(0, 0), (3, BLOCK_BYTES), (2 * BLOCK_BYTES, len(data))]:
        assert np.array_equal(reader.read(start, stop), data[start:stop])
    with pytest.raises(sm.DamagedData, match="a is damaged in the block at byte 65,536"):
        reader.read(2 * BLOCK_BYTES - 1, 2 * BLOCK_BYTES)
    reader.close()


def test_no_change_to_a_manifest_goes_unseen(tmp_path):
    contents = CheckpointManifest(
        "tensor",
        3,
        [CheckpointColumn("rows", BFLOAT16, (2,))],
        {"é": [1]},
        [CheckpointFile("a", 0, 3, "00")],
    )
    data, path = contents.to_bytes(), tmp_path / "_spanmem.json"
    path.write_bytes(data)
    assert CheckpointManifest.load(locate(tmp_path), "tensor") == contents
    for at, byte in enumerate(data):
        for changed in data[:at], data[:at] + bytes([byte ^ 1]) + data[at + 1 :]:
            path.unlink()  # since some file systems flush a file that is rewritten
            path.write_bytes(changed)
            with pytest.raises(sm.DamagedData, match=r"_spanmem\.json"):
                CheckpointManifest.load(locate(tmp_path), "tensor")


@pytest.mark.parametrize(
    ("value", "source", "dtype"),
    [
        (0.5, "f4", "i4"),
        (np.nan, "f8", "i8"),
        (2.0**63, "f8", "i8"),
        (-1, "i8", "u8"),
        (2**63, "u8", "i8"),
        (300, ">i2", "i1"),
        (2, "i1", "?"),
        (1e6, "f4", "f2"),
        (1e300, "f8", BFLOAT16),
        (1.5, BFLOAT16, "i2"),
    ],
)
def test_a_cast_only_rounds(value, source, dtype):
    assert cast(np.array([0, 1], source), np.dtype(dtype), "it").tolist() == [0, 1]
    with pytest.raises(ValueError, match="cannot hold"):
        cast(np.array([0, value], source), np.dtype(dtype), "it")
