"""Installs the package without extras in a new virtual environment, and runs the command."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

UV = shutil.which("uv")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not UV, reason="needs uv")]


def run_checked(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def build_wheel(directory):
    run_checked(UV, "build", "--wheel", "--out-dir", directory, ROOT)
    return next(directory.glob("*.whl"))


def get_git_url(directory):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git and a checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("get_requirement", [build_wheel, get_git_url])
def test_ask_works_without_extras(foveate, tmp_path, get_requirement):
    venv = tmp_path / "venv"
    run_checked(UV, "venv", "--python", sys.executable, venv)
    run_checked(UV, "pip", "install", "--python", venv, get_requirement(tmp_path))
    foveate.use_subprocess = True
    foveate.program = [venv / ("Scripts" if os.name == "nt" else "bin") / "foveate"]
    foveate.env.pop("PYTHONPATH", None)

    foveate.set_replies("Four colours.")
    assert foveate("ask", "What is it?", "photo.jpg").stdout == "Four colours.\n"
    assert foveate.server.requests[0].images[0].size == (120, 80)

    line = foveate.expect_error("ask", "Hi", env=foveate.env_without_keys)
    assert "foveate[local]" in line and "ANTHROPIC_API_KEY" in line
    assert "foveate[serve]" in foveate.expect_error("ui")
