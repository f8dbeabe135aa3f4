"""The docs' blocks that install, run as they stand in a fresh clone."""

import pytest

from tests.docs import shop
from tests.docs.snippet import shows
from tests.install.user import TORCH

pytestmark = pytest.mark.exhaustive


@shows("README.md", "make demo")
def test_make(block, user, clone):
    user.env["ARGS"] = "tests/test_config.py"
    output = user.shell(block.text, clone)
    assert "Checked against pyarrow" in output and " passed" in output


@shows("README.md", "spanmem doctor")
def test_the_first_commands(block, user, clone):
    shop.stock(clone)
    user.shell(block.text, clone)
    shop.check_shuffled(clone / "out")


@shows("from-dask-cuda.md", "./dropin")
def test_in_place_of_dask_cuda(block, user, clone):
    user.shell(block.text, clone)
    user.attempt("dask_cuda")


def check_in_place_of_wholegraph(block, user, clone):
    user.install(TORCH)
    user.shell(block.text, clone)
    user.borrow_kernels()
    user.env["CUDA_VISIBLE_DEVICES"] = ""
    user.attempt("pylibwholegraph")


@shows("from-wholegraph.md", "./dropin")
def test_in_place_of_wholegraph(block, user, clone):
    check_in_place_of_wholegraph(block, user, clone)


@shows("dropin/README.md", "./dropin")
def test_the_drop_ins_own_page(block, user, clone):
    check_in_place_of_wholegraph(block, user, clone)
