"""Shared test support: external files and programs, fixtures and fake servers."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
TOOLS = Path(os.environ.get("FOVEATE_TEST_TOOLS", Path.home() / ".cache" / "foveate-ci"))


def get_shared_path(relative_path):
    """Return the path of a file in the external test data, or skip the test if it is absent."""
    if not (path := SHARED / relative_path).exists():
        pytest.skip(f"needs ../shared/{relative_path}")
    return path


def find_program(name):
    """Return the path of a program from `.ci/run` or PATH, or skip the test if it is absent."""
    directories = [*TOOLS.glob("*/bin"), TOOLS / "node/node_modules/.bin"]
    directories += [*Path("/usr/lib/postgresql").glob("*/bin"), os.environ["PATH"], "/usr/sbin"]
    if not (path := shutil.which(name, path=os.pathsep.join(map(str, directories)))):
        pytest.skip(f"needs the program {name}, which .ci/run installs")
    return path
