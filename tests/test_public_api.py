"""The API that the user docs show changes only on purpose."""

import importlib
import importlib.util
import inspect

import pytest

pytest.importorskip("griffe")

from tools import pin, public

ADVICE = """
If a program that follows the docs would break, restore what was removed or changed, unless users
gain: then put the upgrade step in CHANGELOG.md. Run `make pin`, and commit tests/public-api.txt."""


def test_the_public_api_is_as_pinned():
    if differences := pin.differences(pin.pinned(), pin.facts()):
        pytest.fail("\n".join([*differences, ADVICE]), pytrace=False)


def test_each_kind_of_difference_is_named():
    old, new = ["a: (x)", "b: (y=1)", "c: class"], ["b: (y=2)", "c: class", "d: attribute"]
    assert pin.differences(old, new) == [
        "removed: a",
        "changed: b\n    was (y=1)\n    is  (y=2)",
        "added: d: attribute",
    ]


@pytest.mark.parametrize("package", ["", *public.PACKAGES])
def test_the_source_shows_all_that_is_there_when_it_runs(package):
    """The pin is read from the source, which would miss a member that is made in another way."""
    lack = {"compat.wholegraph": "torch", "dask": "pandas", "pyg": "torch_geometric"}
    if package in ("ray", "torch", *lack) and not importlib.util.find_spec(
        lack.get(package, package)
    ):
        pytest.skip("its extra is not installed")
    module = importlib.import_module(f"spanmem.{package}".rstrip("."))
    pinned = {line.split(": ")[0] for line in pin.pinned()}
    for name in module.__all__:
        thing, path = getattr(module, name), f"{module.__name__}.{name}"
        assert path in pinned or isinstance(thing, type(module))
        ours = [c for c in getattr(thing, "__mro__", ()) if c.__module__.startswith("spanmem.")]
        found = {
            f"{path}.{member}"
            for cls in ours
            for member, value in vars(cls).items()
            if member[0] != "_" and not (inspect.getdoc(value) or "").startswith("Internal:")
        }
        assert found - pinned == set()
