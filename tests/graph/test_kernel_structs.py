"""The sampler's structs are declared in Python and in CUDA, and a launch matches them by order."""

import re
from pathlib import Path

import pytest

from spanmem.graph.sampling.kernels import structs

HEADER = Path(structs.__file__).with_suffix(".cuh").read_text()
STRUCTS = [
    value
    for value in vars(structs).values()
    if hasattr(value, "_fields") and value.__module__ == structs.__name__
]


@pytest.mark.parametrize("struct", STRUCTS, ids=lambda struct: struct.__name__)
def test_a_struct_has_the_same_fields_in_cuda(struct):
    body = re.search(rf"struct {struct.__name__} {{(.*?)(__device__|}};)", HEADER, re.DOTALL)[1]
    assert tuple(re.findall(r"(\w+)[,;]", body)) == struct._fields


def test_faults_have_the_same_numbers_in_cuda():
    body = re.search(r"enum SampleFault {(.*?)}", HEADER)[1]
    found = {name: number for number, name in enumerate(re.findall(r"BAD_(\w+)", body))}
    assert found == {fault.name: fault.value for fault in structs.SampleFault}
