"""Fixtures that run real models on llama.cpp's server. Import them into a test module."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support import TOOLS, find_program, get_shared_path


def get_gguf_directory(model_name):
    """Return the directory of a model's GGUF files. They are converted once and cached."""
    model_directory = TOOLS / "models" / model_name.rpartition("/")[2]
    if not model_directory.exists():
        converter = get_shared_path("smol_to_gguf.py")
        pytest.importorskip("gguf")
        hub = pytest.importorskip("huggingface_hub")
        snapshot_directory = hub.snapshot_download(
            model_name, allow_patterns=["*.json", "*.txt", "*.safetensors"]
        )
        model_directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=model_directory.parent) as temporary_directory:
            subprocess.run(
                [sys.executable, converter, snapshot_directory, f"{temporary_directory}/gguf"],
                check=True,
            )
            os.rename(f"{temporary_directory}/gguf", model_directory)
    return model_directory


@contextmanager
def run_llama_server(model_name, log_path: Path):
    """Run llama-server with `model_name` on a free loopback port, and yield its URL."""
    server_program, model_directory = find_program("llama-server"), get_gguf_directory(model_name)
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    command = [
        server_program,
        "-m",
        model_directory / "model.gguf",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    # Flash attention is several times slower on a CPU.
    command += ["-c", "4096", "-t", "2", "-fa", "off", "--offline", "--no-webui"]
    if (projector := model_directory / "mmproj.gguf").exists():
        command += ["--mmproj", projector]
    url = f"http://127.0.0.1:{port}"
    # OpenMP's default busy-waiting makes the server very slow on a loaded machine.
    env = os.environ | {"OMP_WAIT_POLICY": "passive"}
    with (
        log_path.open("wb") as log_file,
        subprocess.Popen(command, stdout=log_file, stderr=log_file, env=env) as process,
    ):
        try:
            while not _is_healthy(url):
                assert process.poll() is None, log_path.read_text(errors="replace")
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def _is_healthy(url):
    with suppress(OSError), build_opener(ProxyHandler({})).open(f"{url}/health", timeout=5):
        return True
    return False


@pytest.fixture(scope="module")
def llama_vision(tmp_path_factory):
    """Yield the URL of a server with a vision model. Each new image takes about 15 s."""
    log_path = tmp_path_factory.mktemp("llama") / "log"
    with run_llama_server("HuggingFaceTB/SmolVLM-256M-Instruct", log_path) as url:
        yield url


@pytest.fixture(scope="module")
def llama_text(tmp_path_factory):
    """Yield the URL of a server with a text-only model."""
    log_path = tmp_path_factory.mktemp("llama") / "log"
    with run_llama_server("HuggingFaceTB/SmolLM2-135M-Instruct", log_path) as url:
        yield url
