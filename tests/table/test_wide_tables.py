"""Cutting and joining batches a buffer at a time, as tables of many columns need."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from spanmem.memory.buffer import Tier
from spanmem.query.physical.batches import table_of
from spanmem.table.ops.concat import concatenate
from spanmem.table.ops.split import split_rows
from tests import oracle, samples


def batch_of(data):
    return concatenate(sm.Table.from_arrow(data).record_batches())


def rows_of(batch, schema):
    return oracle.rows_of(table_of(schema, [batch], batch.runtime).to_arrow())


@pytest.mark.parametrize("nulls", [0, 0.3])
def test_a_batch_of_every_type_is_split(ctx, nulls):
    text = pa.string()
    nested = [pa.list_(pa.list_(text)), pa.struct({"a": text, "b": pa.list_(pa.int16(), 2)})]
    data = samples.table(0, [*samples.FLAT, *nested], 50, nulls)
    batch, cuts = batch_of(data), [0, 1, 8, 33, 50]
    parts = split_rows(batch, cuts)
    for part, (start, end) in zip(parts, pairwise(cuts), strict=True):
        found = rows_of(part, data.schema)
        assert found == oracle.rows_of(data[start:end]) and len(part.buffers) == 1


@pytest.mark.parametrize("spilled", [False, True])
def test_neighbouring_column_buffers_are_read_as_one_range(tight, monkeypatch, spilled):
    kinds = [np.int8, np.int64, np.float32]
    data = pa.table({f"c{i}": (np.arange(101) + i).astype(kinds[i % 3]) for i in range(300)})
    runtime, packed = tight.runtime, concatenate([batch_of(data[:50]), batch_of(data[50:])])
    batches = [packed, packed.slice(3, 97)]
    for tier in (Tier.DEVICE, Tier.HOST) if spilled else ():
        runtime.memory.evict(packed.buffers[0], tier)
    pins, pin = [], runtime.memory.pin_in_place
    monkeypatch.setattr(
        runtime.memory, "pin_in_place", lambda buffer: pins.append(1) or pin(buffer)
    )
    twice = concatenate([packed, packed])
    assert len(pins) <= 4 and rows_of(twice, data.schema) == 2 * oracle.rows_of(data)
    wanted = oracle.rows_of(data) + oracle.rows_of(data[3:100])
    assert rows_of(concatenate(batches), data.schema) == wanted


@pytest.mark.parametrize("nulls", [0, 0.3, 1])
def test_batches_are_joined_into_a_buffer_for_each_column(ctx, nulls):
    text = pa.string()
    nested = [pa.list_(pa.list_(text)), pa.struct({"a": text, "b": pa.list_(pa.int16(), 2)})]
    data = samples.table(0, [*samples.FLAT, *nested], 64, nulls)
    joined = concatenate([batch_of(data[:20]), batch_of(data[20:])], by_column=True)
    assert rows_of(joined, data.schema) == oracle.rows_of(data)
    own_buffers = [joined.select([column]).buffers for column in range(data.num_columns)]
    assert max(map(len, own_buffers)) == 1
    assert len({buffer for own in own_buffers for buffer in own}) == sum(map(len, own_buffers))
