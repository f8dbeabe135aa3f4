import shutil
import subprocess
import sys

import pytest

from tests.docs.pages import ROOT
from tests.install.user import User


@pytest.fixture
def user(tmp_path):
    yield User(tmp_path)
    shutil.rmtree(tmp_path)  # some take gigabytes


@pytest.fixture
def clone(user):
    """Of the last commit."""
    user.run("git", "clone", "--quiet", ROOT, "clone")
    return user.home / "clone"


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    """Of spanmem and of the drop-in, each built from its sdist."""
    pytest.importorskip("hatchling")
    found = {}
    for name, source in {"spanmem": ROOT, "spanmem-dropin": ROOT / "dropin"}.items():
        folder = tmp_path_factory.mktemp(name)
        build = [sys.executable, "-m", "hatchling", "build", "--directory", folder, "--target"]
        subprocess.run([*build, "sdist"], cwd=source, check=True)
        (sdist,) = folder.iterdir()
        subprocess.run(["tar", "-xf", sdist, "--strip-components=1"], cwd=folder, check=True)
        subprocess.run([*build, "wheel"], cwd=folder, check=True)
        (found[name],) = folder.glob("*.whl")
    return found
