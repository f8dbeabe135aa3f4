"""The layers under a checkpoint that need no store."""

import io

import numpy as np
import pytest

import spanmem as sm
from spanmem.files.systems import locate
from spanmem.store.dtypes import BFLOAT16
from spanmem.store.files import checked
from spanmem.store.files.casting import cast
from spanmem.store.files.checked import BLOCK_BYTES
from spanmem.store.files.contents import Column, Contents, Shard
from tests.store.filing import sample


def test_a_range_needs_only_its_own_blocks(tmp_path):
    data, sink = sample((3 * BLOCK_BYTES + 5,), "uint8"), io.BytesIO()
    writer = checked.Writer(sink)
    for piece in np.split(data, [0, 7, BLOCK_BYTES, 3 * BLOCK_BYTES - 1]):
        writer.write(piece)
    checksum = writer.finish()
    sink.getbuffer()[BLOCK_BYTES] ^= 1
    (tmp_path / "a").write_bytes(sink.getvalue())
    reader = checked.Reader(locate(tmp_path / "a"), len(data), checksum)
    for start, stop in [(0, 0), (3, BLOCK_BYTES), (2 * BLOCK_BYTES, len(data))]:
        assert np.array_equal(reader.read(start, stop), data[start:stop])
    with pytest.raises(sm.DamagedData, match="a is damaged in the block at byte 65,536"):
        reader.read(2 * BLOCK_BYTES - 1, 2 * BLOCK_BYTES)
    reader.close()


def test_no_change_to_a_manifest_goes_unseen(tmp_path):
    contents = Contents(
        "tensor", 3, [Column("rows", BFLOAT16, (2,))], {"é": [1]}, [Shard("a", 0, 3, "00")]
    )
    data, path = contents.to_bytes(), tmp_path / "_spanmem.json"
    path.write_bytes(data)
    assert Contents.load(locate(tmp_path), "tensor") == contents
    for at, byte in enumerate(data):
        for changed in data[:at], data[:at] + bytes([byte ^ 1]) + data[at + 1 :]:
            path.unlink()  # since some file systems flush a file that is rewritten
            path.write_bytes(changed)
            with pytest.raises(sm.DamagedData, match=r"_spanmem\.json"):
                Contents.load(locate(tmp_path), "tensor")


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
