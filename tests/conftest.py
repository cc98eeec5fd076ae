import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clear_provider_environment(monkeypatch):
    """Remove the developer's keys and endpoints, so that no test can reach a real service."""
    for name in list(os.environ):
        if (
            name.endswith(("_API_KEY", "_BASE_URL"))
            or name.startswith(("AWS_", "AZURE_", "GOOGLE_", "ANTHROPIC_", "CLOUD_ML_"))
            or name in ("FOVEATE_MODEL", "FOVEATE_DATABASE_URL")
        ):
            monkeypatch.delenv(name)
    # The default credential chains must read no developer's file and query no metadata service.
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG":
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")


def pytest_sessionfinish(session):
    """Fail on skipped tests if FOVEATE_NO_SKIPS is set, as it is in CI, where all is installed."""
    if hasattr(session.config, "workerinput"):
        return  # Only the pytest-xdist controller has every report and sets the exit status.
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("FOVEATE_NO_SKIPS") and reporter.stats.get("skipped"):
        reporter.write_line("\nFOVEATE_NO_SKIPS is set, so the skips fail this run.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def vendor(monkeypatch):
    """Yield a function that starts a `FakeServer` and points providers created later at it."""
    from tests.support.fake_server import FakeServer

    with ExitStack() as stack:

        def start_server(*args, **options):
            server = stack.enter_context(FakeServer(*args, **options))
            for name, value in server.env.items():
                monkeypatch.setenv(name, value)
            return server

        monkeypatch.setattr("foveate.llm.http_provider.INITIAL_BACKOFF_SECONDS", 0.001)
        yield start_server
