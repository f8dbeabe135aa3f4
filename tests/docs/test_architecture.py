"""The guide to the source names real files, and its kernel works."""

import importlib
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import spanmem
from spanmem.device.kernels import cuda_compiler
from spanmem.table.flat_column import FlatColumn
from tests.docs import pages
from tests.docs.snippet import only_checks

SOURCE = Path(spanmem.__file__).parent
FILES = {"kernels.cu": "__global__", "cpu.py": "@kernel", "__init__.py": "KernelModule("}


@pytest.mark.parametrize("page", ["architecture.md", "design.md"])
def test_the_files_and_classes_that_a_page_names_exist(page):
    text = re.sub(r"(?s)```.*?```", "", (pages.ROOT / "docs" / page).read_text())
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", text)
    assert paths
    assert [p for p in paths if not (SOURCE / p).exists() and not (pages.ROOT / p).exists()] == []
    code = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    classes = re.findall(r"`([A-Z][a-z]\w+)`", text)
    assert [name for name in classes if not re.search(rf"\b{name}\b", code)] == []


@pytest.fixture
def operator(tmp_path):
    """The page's three files, in a package that is laid out like spanmem."""
    package = tmp_path / "trial"
    folder = package / "table" / "kernels" / "negate"
    folder.mkdir(parents=True)
    for parent in list(folder.parents)[:3]:
        (parent / "__init__.py").touch()
    shutil.copytree(SOURCE / "device" / "kernels", package / "device" / "kernels")
    for name, words in FILES.items():
        (folder / name).write_text(pages.find("docs/architecture.md", words).text)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        yield importlib.import_module("trial.table.kernels.negate")
    for name in [name for name in sys.modules if name.partition(".")[0] == "trial"]:
        del sys.modules[name]


@only_checks("architecture.md", "@kernel", because="it is one of the operator's files")
@only_checks("architecture.md", "KernelModule(", because="it is one of the operator's files")
def test_the_new_operator_runs(operator, ctx):
    values = np.arange(-500, 500)
    column = FlatColumn.from_array(ctx.runtime, values, pa.int64())
    found = operator.negate(ctx.runtime, column).to_numpy(ctx.runtime, np.int64)
    assert found.tolist() == (-values).tolist()


@only_checks("architecture.md", "__global__", because="only the test above, on a GPU, runs it")
def test_its_cuda_kernel_compiles(operator, tmp_path):
    pytest.importorskip("cuda.core")
    assert cuda_compiler.build(operator.KERNELS.source, "sm_80", (), tmp_path)[:4] == b"\x7fELF"
