"""What the tests of checkpoints and files share."""

import numpy as np
import pytest

import spanmem as sm
from spanmem.store.kernels.dtypes import as_dtype


def sample(shape, dtype="float32", seed=0):
    """Any bits, NaNs among them."""
    dtype, random = as_dtype(dtype), np.random.default_rng(seed)
    count = int(np.prod(shape)) * dtype.itemsize
    return (
        random.integers(0, 2 if dtype.kind == "b" else 256, count, "u1").view(dtype).reshape(shape)
    )


def fill(tensor, array):
    own = np.arange(tensor.local_range.start, tensor.local_range.stop)
    tensor.scatter(own, array[own])
    return tensor


def tensor_of(array, **options):
    return fill(sm.DistTensor(array.shape, array.dtype, **options), array)


def check(tensor, expected):
    found = tensor.gather(np.arange(tensor.shape[0]))
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    same = found.tobytes() == expected.tobytes()  # apart, so that pytest prints no bytes
    assert same


def check_and_close(tensor, expected):
    with tensor:
        check(tensor, expected)


def refused(kind, words, call, *args, **options):
    try:
        with pytest.raises(kind, match=words):
            call(*args, **options)
    except pytest.fail.Exception as error:  # which is no Exception, and would end the rank
        raise AssertionError(f"{words}: {error}") from None


def once(ctx, action, *args):
    sm.barrier(ctx)
    if ctx.rank == 0:
        action(*args)
    sm.barrier(ctx)


def check_no_drafts(folder):
    assert not list(folder.rglob(".spanmem-draft-*"))
