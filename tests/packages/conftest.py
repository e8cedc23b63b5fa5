"""These tests need root and more than `make setup` installs. `scripts/test-matrix packages` runs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Returns the directory with the packages of a release number, and builds them on first use."""
    if os.geteuid():
        pytest.skip("needs root")
    top = tmp_path_factory.mktemp("packages")

    def directory(release):
        out = top / str(release)
        if not out.exists():
            env = {**os.environ, "PACKAGE_RELEASE": str(release)}
            subprocess.run([CHECKOUT / "scripts/build-packages", out], env=env, check=True)
        return out

    return directory


@pytest.fixture(scope="session")
def old_wheels(tmp_path_factory):
    """The last release from before there were packages, with its libraries."""
    top = tmp_path_factory.mktemp("old")
    git = ["git", "-c", "safe.directory=*", "-C", CHECKOUT, "archive", "--prefix=source/", "19a7c83"]
    subprocess.run(["tar", "-x", "-C", top], input=subprocess.check_output(git), check=True)
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--wheel-dir", top / "wheels", top / "source"]
    subprocess.run(pip, check=True)
    return top / "wheels"
