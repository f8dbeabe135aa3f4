"""How record batches share their dictionaries, and what pyarrow must provide to export them."""

import pyarrow as pa

import spanmem as sm
from spanmem.table.layout import physical_layout_of


def categories(values):
    return pa.DictionaryArray.from_arrays(pa.array([1, 0], pa.int32()), values, ordered=True)


def test_equal_dictionaries_are_kept_once(ctx):
    first, second = (sm.Table.from_arrow({"d": categories(pa.array(["a", "b"]))}) for _ in range(2))
    assert first.as_one_batch().dictionaries[0] is second.as_one_batch().dictionaries[0]


def test_dictionaries_with_the_same_bytes_keep_their_own_types(ctx):
    floats = pa.array([7, 3], pa.float32())
    table = sm.Table.from_arrow(
        {
            "bits": categories(floats.view(pa.int32())),
            "floats": categories(floats),
            "more_floats": categories(pa.array([7, 3, 5], pa.float32())),
        }
    )
    assert (table["bits"] < table["bits"]).to_arrow().to_pylist() == [False, False]
    assert (table["floats"] <= table["more_floats"]).to_arrow().to_pylist() == [True, True]


def test_a_new_layout_reaches_the_dictionaries(ctx):
    batch = sm.Table.from_arrow({"d": pa.array(["a", "b"]).dictionary_encode()}).as_one_batch()
    layout = physical_layout_of([pa.dictionary(pa.int32(), pa.large_string())])
    first, second = batch.with_layout(layout), batch.with_layout(layout)
    assert first.column(0).type == pa.large_string()
    assert first.dictionaries[0] is second.dictionaries[0]


def test_pyarrow_has_the_private_methods_that_c_data_calls():
    assert callable(pa.Array._export_to_c)
    assert callable(pa.RecordBatch._import_from_c)
    assert callable(pa.Schema._import_from_c_capsule)
