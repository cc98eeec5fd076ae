import pytest

from foveate import Agent, MockLLM
from tests.support.services import backend  # noqa: F401


@pytest.fixture(autouse=True)
def long_health_timeout(monkeypatch):
    """A healthy store must pass its check on a loaded machine too."""
    monkeypatch.setattr("foveate.store.run_store._HEALTH_TIMEOUT_SECONDS", 60)


@pytest.fixture
async def make_agent(backend):  # noqa: F811
    """A factory of agents on `backend`, closed at teardown. The default model answers "ok"."""
    agents = []

    def make_agent(script=lambda request: "ok", **options):
        agents.append(Agent(MockLLM(script), **backend.settings | options))
        return agents[-1]

    yield make_agent
    for agent in agents:
        await agent.aclose()
