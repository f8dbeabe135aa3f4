"""A kernel gets a named tuple as bare words, so its fields must be those of the CUDA struct."""

import importlib
import re
from pathlib import Path

import pytest

import spanmem
from spanmem.device.kernels.cache import module_of

PACKAGE = Path(spanmem.__file__).parent


def cuda_fields(body):
    """Return the names of the fields in the text between a struct's braces."""
    data = re.sub(r"//.*", "", body).split("__device__")[0]  # Methods follow the fields.
    return tuple(re.findall(r"(\w+)\s*[,;]", data))


def structs_in_both_languages():
    cuda = {}
    for path in sorted(PACKAGE.rglob("*.cu*")):
        for name, body in re.findall(r"^struct (\w+) \{(.*?)\};", path.read_text(), re.M | re.S):
            cuda[name] = cuda_fields(body)
    for path in sorted(PACKAGE.rglob("*.py")):
        for name in re.findall(r"^class (\w+)\(NamedTuple\)", path.read_text(), re.M):
            # A CPU kernel's own records never reach a GPU.
            if name.lstrip("_") in cuda and not path.stem.startswith("cpu"):
                yield pytest.param(module_of(path), name, cuda[name.lstrip("_")], id=name)


@pytest.mark.parametrize(("module", "name", "fields"), list(structs_in_both_languages()))
def test_a_named_tuple_has_the_fields_of_its_struct_in_order(module, name, fields):
    assert getattr(importlib.import_module(module), name)._fields == fields
