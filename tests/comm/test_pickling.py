import gc
import pickle
import weakref

import numpy as np
import pytest

from spanmem.comm import pickling


class Heavy:
    def __reduce__(self):
        raise AssertionError("it should have been set aside")


def setting_aside(kept):
    def reducer(value):
        if not isinstance(value, Heavy):
            return None
        kept.append(value)
        return pickling.by_reference(len(kept) - 1)

    return reducer


def test_objects_are_set_aside_once_each_and_put_back():
    first, second, kept = Heavy(), Heavy(), []
    pickled = pickling.dumps({"a": [first, second, first], "f": lambda: 7}, setting_aside(kept))
    assert kept == [first, second]
    copy = pickling.loads(pickled, ["one", "two"].__getitem__)
    assert (copy["a"], copy["f"]()) == (["one", "two", "one"], 7)


def test_memory_that_is_set_aside_is_not_copied():
    array, exported = np.arange(10_000), []
    pickled = pickling.dumps(array, keep_in_band=exported.append)
    assert len(pickled) < 1000
    assert np.shares_memory(pickling.loads(pickled, None, exported), array)


def test_plain_pickle_refuses_references():
    with pytest.raises(TypeError, match="refers to objects outside it"):
        pickle.loads(pickling.dumps(Heavy(), setting_aside([])))


def test_a_value_is_freed_without_the_garbage_collector():
    value = Heavy()
    reference = weakref.ref(value)
    gc.disable()
    try:
        pickling.dumps([value], setting_aside([]))
        del value
        assert reference() is None
    finally:
        gc.enable()
