import os

import pytest

from foveate.llm import http_provider
from tests.support.fake_server import FakeServer


@pytest.fixture(autouse=True)
def shorten_backoff_and_clear_proxies(monkeypatch):
    monkeypatch.setattr(http_provider, "INITIAL_BACKOFF_SECONDS", 0.001)
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def server(monkeypatch):
    """Start a fake server and point every vendor's environment variables at it."""
    with FakeServer() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
